"""Reading and writing `optimizer.state` behaves as with torch.optim, in every state format."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist

import fused_optim as fo
from fused_optim.compat.apex import optimizers as apex
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.formats import QUANTIZED_FORMATS, QUANTIZED_VARIANTS
from tests.support.optimizers import NAMES_WITHOUT_SHAPED_STATE, OPTIMIZERS
from tests.support.process_launcher import run_on_ranks
from tests.support.training import (
    clone_params,
    get_params,
    get_saved_state,
    make_params,
    save_and_load,
    set_grads,
    take_snapshot,
    train,
)

# The relative error that each format's rounding can cause in a moment or an update.
TOLERANCES = {
    "fp32": 1e-4,
    "bf16": 0.01,
    "fp16": 2e-3,
    "int8": 0.03,
    "dynamic8": 0.04,
    "fp8_e4m3": 0.1,
    "fp8_e5m2": 0.2,
    "int4": 0.3,
}
TORCH_PAIRS = {
    "adamw": (partial(fo.FusedAdamW, lr=0.01, amsgrad=True), partial(torch.optim.AdamW, lr=0.01, amsgrad=True)),
    "sgd": (partial(fo.FusedSGD, lr=0.01, momentum=0.9), partial(torch.optim.SGD, lr=0.01, momentum=0.9)),
    "adagrad": (partial(fo.FusedAdagrad, lr=0.01), partial(torch.optim.Adagrad, lr=0.01)),
    "rmsprop": tuple(
        partial(optimizer_class, alpha=0.9, momentum=0.5, centered=True)
        for optimizer_class in (fo.FusedRMSprop, torch.optim.RMSprop)
    ),
}


def get_matrix_keys(state, only_moments=False):
    """Returns the keys of the matrices in `state`, which excludes scalars and factored state."""
    return [key for key in state if state[key].dim() == 2 and not (only_moments and key.startswith("master"))]


def get_row_keys(state, only_moments):
    """Returns the keys of all state that has one entry per row of the parameter."""
    return [*get_matrix_keys(state, only_moments), *state.keys() & {"exp_avg_sq_row", "exp_avg_res_row"}]


def zero_rows(state, p):
    for key in get_matrix_keys(state):
        state[key][:40] = 0


def zero_through_views(state, p):
    for key in get_matrix_keys(state):
        state[key].data.narrow(0, 100, 300).t()[1].zero_()
        state[key].view(-1)[torch.arange(2000, 2100, device=p.device)] = 0


def assign_zeros(state, p):
    for key in get_matrix_keys(state, only_moments=True):
        state[key] = torch.zeros_like(p)


def shrink_in_place(state, p):
    keys = get_matrix_keys(state, only_moments=True)
    torch._foreach_mul_([state[key] for key in keys], [0.25 if "sq" in key else 0.5 for key in keys])


def drop_rows(state, p, only_moments=False):
    row_mask = torch.arange(len(p), device=p.device) % 7 != 0
    p.data, p.grad = p.data[row_mask], None
    for key in get_row_keys(state, only_moments):
        state[key] = state[key][row_mask]


def add_rows(state, p, only_moments=False):
    p.data, p.grad = torch.cat([p.data, p.data[:11]]), None
    for key in get_row_keys(state, only_moments):
        state[key] = torch.cat([state[key], torch.zeros(11, *state[key].shape[1:], device=p.device)])


def swap_data(state, p):
    for key in get_matrix_keys(state):
        state[key].data = state[key].data.roll(1, 0)


def offload_and_restore(state, p):
    for target in ("cpu", p.device):
        for key in state:
            state[key] = state[key].to(target)


EDITS = {
    each.__name__: each
    for each in (
        zero_rows,
        zero_through_views,
        assign_zeros,
        shrink_in_place,
        drop_rows,
        add_rows,
        swap_data,
        offload_and_restore,
    )
} | {f"{each.__name__}_of_moments": partial(each, only_moments=True) for each in (drop_rows, add_rows)}


def assert_edit_matches_torch(edit, name, state_format, device="cpu", dtype=torch.float32, **options):
    create_fused, create_reference = TORCH_PAIRS[name]
    (p,) = make_params([(2000, 3)], device, dtype)
    fused, reference = (
        create_fused([p], state_format=state_format, **options),
        create_reference(clone_params([p], torch.float32, "cpu")),
    )
    (q,) = get_params(reference)
    for optimizer, param in ((fused, p), (reference, q)):
        EDITS[edit](train(optimizer, 8, rounded_to=dtype).state[param], param)
    keys = get_matrix_keys(reference.state[q])
    assert get_matrix_keys(fused.state[p], only_moments=True) == keys
    for key in keys:
        assert fused.state[p][key].shape == p.shape
        assert torch.equal(fused.state[p][key].cpu() == 0, reference.state[q][key] == 0) or "sq" not in key
    resumed = create_fused(clone_params([p]), state_format=state_format, **options)
    resumed.load_state_dict(save_and_load(fused.state_dict()))

    (initial,), reference_initial = fused.fp32_weights(), q.detach().clone()
    for optimizer in (fused, resumed, reference):
        train(optimizer, range(8, 11), rounded_to=dtype)
    assert (
        compute_relative_error([fused.fp32_weights()[0] - initial], [q - reference_initial]) < TOLERANCES[state_format]
    )
    assert (
        compute_relative_error([fused.state[p][key] for key in keys], [reference.state[q][key] for key in keys])
        < TOLERANCES[state_format]
    )
    assert_identical(take_snapshot(resumed), take_snapshot(fused))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("state_format", "block_wise"), [("fp32", True), *QUANTIZED_VARIANTS])
def test_edit_matches_torch_in_every_format(edit, state_format, block_wise):
    assert_edit_matches_torch(edit, "adamw", state_format, block_wise=block_wise)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["sgd", "adagrad", "rmsprop"])
@pytest.mark.parametrize("state_format", ["int8", "bf16"])
def test_edit_matches_torch_for_sgd_adagrad_and_rmsprop(edit, name, state_format):
    assert_edit_matches_torch(edit, name, state_format)


@pytest.mark.parametrize("name", NAMES_WITHOUT_SHAPED_STATE)
@pytest.mark.parametrize("edit", EDITS)
def test_edit_of_int8_state_matches_the_edit_of_fp32_state(name, edit):
    """torch.optim lacks most of these classes, so the reference is the same class with plain tensors as its state."""
    quantized = train(OPTIMIZERS[name](make_params([(2000, 3)]), state_format="int8"), 8)
    plain = OPTIMIZERS[name](clone_params(get_params(quantized)))
    plain.load_state_dict(save_and_load(quantized.state_dict()))
    updates, moments = [], []
    for optimizer in (quantized, plain):
        (p,) = get_params(optimizer)
        EDITS[edit](optimizer.state[p], p)
        initial = p.detach().clone()
        train(optimizer, [8])
        updates.append([p.detach() - initial])
        moments.append(optimizer.moments(p))
    assert compute_relative_error(*updates) < TOLERANCES["int8"]
    for key, expected in moments[1].items():
        assert (moments[0][key] - expected).norm() <= TOLERANCES["int8"] * expected.norm(), key


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_edit_matches_torch_with_masters(device, edit, dtype):
    assert_edit_matches_torch(edit, "adamw", "int8", device, dtype)


@pytest.mark.parametrize("edit", ["zero_rows", "assign_zeros", "offload_and_restore"])
@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_an_edit_of_paged_state_is_ordered_after_queued_steps(cuda_device, edit, state_format):
    assert_edit_matches_torch(edit, "adamw", state_format, "cuda", paged=True)


@pytest.mark.parametrize("name", NAMES_WITHOUT_SHAPED_STATE)
@pytest.mark.parametrize("state_format", QUANTIZED_FORMATS)
def test_reading_state_returns_the_moments_and_changes_nothing(name, state_format):
    p = torch.randn(16, 16, 5, 5).contiguous(memory_format=torch.channels_last)
    optimizer = train(OPTIMIZERS[name]([p], state_format=state_format), 3)
    before = take_snapshot(optimizer)
    assert optimizer.state[p].keys() == train(OPTIMIZERS[name]([p.clone()]), 1).state_dict()["state"][0].keys()
    for key, values in optimizer.moments(p).items():
        exposed = optimizer.state[p][key].float()
        for read in (torch.clone, torch.norm, torch.flatten, lambda t: t[3, :, 1:].mT, lambda t: t.double().sum(1)):
            torch.testing.assert_close(read(exposed), read(values), rtol=1e-6, atol=0)
        with torch.inference_mode():
            assert torch.equal(exposed.reshape(16, -1)[2], values[2].flatten())
        assert exposed.tolist() == exposed.cpu().numpy().tolist() == save_and_load(exposed).tolist() == values.tolist()
        exposed.clone().zero_()
    assert_identical(take_snapshot(optimizer), before)


@pytest.mark.parametrize("state_format", QUANTIZED_FORMATS)
def test_a_write_leaves_other_quantization_blocks_unchanged(state_format):
    (p,) = make_params([5000])
    optimizer = train(fo.FusedAdamW([p], state_format=state_format), 20)
    for key, before in optimizer.moments(p).items():
        optimizer.state[p][key].masked_fill_(torch.arange(5000) < 256, 0)
        assert_identical(optimizer.moments(p)[key], torch.cat([torch.zeros(256), before[256:]]))


def test_a_retained_view_reflects_later_steps():
    (p,) = make_params([(50, 100)])
    optimizer = train(fo.FusedAdamW([p], state_format="int8"), 1)
    row = optimizer.state[p]["exp_avg"][7]
    train(optimizer, [1])
    assert torch.equal(row, optimizer.moments(p)["exp_avg"][7])
    row.zero_()
    assert not optimizer.moments(p)["exp_avg"][7].any()


def test_state_stays_quantized_and_exact_when_moved_to_the_cpu_and_back(cuda_device):
    offloaded, resident = (train(fo.FusedAdamW(make_params([2**16], "cuda"), state_format="int8"), 3) for _ in range(2))
    (state,) = offloaded.state.values()
    before = torch.cuda.memory_allocated()
    for value in state.values():
        value.data = value.data.to("cpu")
    assert 2 * 2**16 <= before - torch.cuda.memory_allocated() < 2.2 * 2**16
    assert get_saved_state(offloaded)["exp_avg.int8"].is_cpu
    assert_identical(take_snapshot(train(offloaded, [3])), take_snapshot(train(resident, [3])))


@pytest.mark.parametrize("optimizer_class", [OPTIMIZERS["adamw"], OPTIMIZERS["rmsprop"], apex.FusedAdam])
@pytest.mark.parametrize("copy_optimizer", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_of_the_optimizer_has_the_same_state(optimizer_class, copy_optimizer):
    first = train(optimizer_class(make_params([5000]), state_format="int8"), 3)
    second = copy_optimizer(first)
    assert [list(state) for state in second.state.values()] == [list(state) for state in first.state.values()]
    assert_identical(take_snapshot(train(second, [3])), take_snapshot(train(first, [3])))


def test_a_shallow_copy_of_the_optimizer_shares_its_state():
    first, reference = (train(fo.FusedAdamW(make_params([5000]), state_format="int8"), 1) for _ in range(2))
    second = train(copy.copy(first), [1])
    assert second.state is first.state
    assert_identical(take_snapshot(first), take_snapshot(train(reference, [1])))


def test_state_of_the_wrong_size_raises_before_any_write():
    optimizer = train(fo.FusedAdamW(make_params([5000, 5000]), state_format="int8"), 1)
    first, second = get_params(optimizer)
    optimizer.state[second]["exp_avg"] = optimizer.state[second]["exp_avg"][:4000]
    before = clone_params([first, second])
    with pytest.raises(ValueError, match=r"\[1\]\]\['exp_avg'\] has shape \(4000,\)"):
        optimizer.step()
    assert_identical([first, second], before)


def _all_reduce_moment():
    (p,) = make_params([5000])
    optimizer = fo.FusedAdamW([p], state_format="int8")
    set_grads([p], dist.get_rank())
    optimizer.step()
    local = optimizer.moments(p)["exp_avg"]
    dist.all_reduce(optimizer.state[p]["exp_avg"])
    return local, optimizer.moments(p)["exp_avg"]


def test_a_collective_writes_a_moment():
    (first, summed), (second, _) = run_on_ranks(2, _all_reduce_moment)
    assert compute_relative_error([summed], [first + second]) < TOLERANCES["int8"]


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_a_momentum_buffer_without_a_step_count_is_used(state_format):
    (p,) = make_params([5000])
    reference = train(torch.optim.SGD(clone_params([p]), lr=0.1, momentum=0.9), 3)
    fused, (q,) = fo.FusedSGD([p], lr=0.1, momentum=0.9, state_format=state_format), get_params(reference)
    fused.state[p] = copy.deepcopy(reference.state[q])
    buffers = [train(each, [3]).state[param]["momentum_buffer"] for each, param in ((fused, p), (reference, q))]
    assert compute_relative_error(buffers[:1], buffers[1:]) < TOLERANCES[state_format]


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
@pytest.mark.parametrize("key", ["step", "exp_avg", "master_remainder"])
def test_state_shared_by_two_parameters_raises_before_any_write(state_format, key):
    optimizer = train(fo.FusedAdamW(make_params([5000, 5000], dtype=torch.bfloat16), state_format=state_format), 1)
    first, second = optimizer.state.values()
    second[key] = first[key]
    before = take_snapshot(optimizer)
    with pytest.raises(ValueError, match=r"state\[param_groups.* shares memory with state\["):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), before)


def create_moment_and_plain_copy(**options):
    """Returns a trained optimizer, its `state` entry "exp_avg", and a plain tensor with the same values."""
    (p,) = make_params([(100, 64)], options.pop("device", "cpu"))
    optimizer = train(fo.FusedAdamW([p], **{"state_format": "int8"} | options), 3)
    return optimizer, optimizer.state[p]["exp_avg"], optimizer.moments(p)["exp_avg"]


def fill_after_assigning_data(moment):
    moment.data = buffer = torch.ones(2, *moment.shape)[1]
    buffer.zero_()  # Simulates a non-blocking copy from the GPU that completes after the assignment.


ALIAS_WRITES = {
    "as integers": lambda moment: moment[3:50].view(torch.int32).zero_(),
    "as bytes": lambda moment: moment.view(torch.uint8)[5:, 8:200].zero_(),
    "as complex": lambda moment: torch.view_as_complex(moment.view(-1, 2))[7:].zero_(),
    "shallow copy": lambda moment: copy.copy(moment).zero_(),
    "reshaped in place": lambda moment: moment[:50].unsqueeze_(0).transpose_(1, 2).zero_(),
    "new data": fill_after_assigning_data,
}


@pytest.mark.parametrize("write", ALIAS_WRITES)
def test_a_write_through_any_alias_reaches_the_moment(write):
    optimizer, moment, plain = create_moment_and_plain_copy()
    for each in (moment, plain):
        ALIAS_WRITES[write](each)
    actual = optimizer.moments(get_params(optimizer)[0])["exp_avg"]
    assert (actual - plain).norm() <= TOLERANCES["int8"] * plain.norm()


def test_a_moment_supports_formatting_and_the_meta_device():
    _, moment, plain = create_moment_and_plain_copy()
    assert f"{moment[3, 4]:.3f}" == f"{plain[3, 4]:.3f}"
    assert moment.to("meta").sum().is_meta


def assign_as_data(moment):
    holder = torch.zeros(moment.shape)
    holder.data = moment
    holder.sum()


@pytest.mark.parametrize(
    "access_memory", [torch.Tensor.data_ptr, torch.from_dlpack, assign_as_data, lambda t: t.apply_(abs)]
)
def test_accessing_a_quantized_moments_memory_raises(access_memory):
    with pytest.raises((RuntimeError, BufferError), match="has no memory"):
        access_memory(create_moment_and_plain_copy()[1])


def test_a_moment_moves_to_shared_memory():
    optimizer, moment, _ = create_moment_and_plain_copy()
    assert not moment.is_shared()
    assert moment.share_memory_() is moment and moment.is_shared()
    moment.mul_(0.9999)
    saved = get_saved_state(train(optimizer, [3]))
    assert saved["exp_avg.int8"].is_shared() and saved["exp_avg.int8_scales"].is_shared()


@pytest.mark.parametrize("state_format", ["int8", "fp8_e4m3", "dynamic8"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_torch_optimizer_can_step_on_quantized_state(state_format, foreach):
    fused, _, _ = create_moment_and_plain_copy(state_format=state_format)
    (p,) = get_params(fused)
    on_quantized, on_plain = (torch.optim.AdamW(params, foreach=foreach) for params in ([p], clone_params([p])))
    on_quantized.state[p] = fused.state[p]
    on_plain.state[get_params(on_plain)[0]] = {key: value.clone() for key, value in fused.state[p].items()}
    # Each step changes the second moment by less than the spacing of adjacent codes.
    actual, expected = (next(iter(train(each, 50, size=0.05).state.values())) for each in (on_quantized, on_plain))
    assert compute_relative_error([actual["exp_avg_sq"]], [expected["exp_avg_sq"]]) < 1e-3


def test_a_second_moment_may_be_negative_between_two_edits():
    optimizer, _, _ = create_moment_and_plain_copy()
    moment = optimizer.state[get_params(optimizer)[0]]["exp_avg_sq"]
    before = moment.clone()
    assert compute_relative_error([moment.log_().exp_()], [before]) < 1e-5


@pytest.mark.parametrize("edit", ["zero_rows", "zero_through_views", "shrink_in_place"])
def test_an_edit_that_the_format_can_represent_stays_quantized(edit):
    (p,) = make_params([(2000, 3)])
    optimizer = train(fo.FusedAdamW([p], state_format="int8"), 3)
    EDITS[edit](optimizer.state[p], p)
    assert get_saved_state(optimizer).keys() >= {"exp_avg.int8", "exp_avg_sq.int8"}


COUPLED_ENCODINGS = {
    "per-tensor scale": (partial(fo.FusedAdamW, block_wise=False), "exp_avg"),
    "variance": (partial(fo.FusedRMSprop, centered=True), "grad_avg"),
}


@pytest.mark.parametrize("name", [*COUPLED_ENCODINGS, "blocks"])
@pytest.mark.parametrize("edit", ["zero_rows", "swap_data"])
def test_a_retained_moment_stays_valid_when_steps_convert_it(name, edit):
    optimizer_class, key = COUPLED_ENCODINGS.get(name, (fo.FusedAdamW, "exp_avg"))
    (p,) = make_params([(2000, 3)])
    optimizer = train(optimizer_class([p], state_format="int8"), 3)
    moment_reference = optimizer.state[p][key]
    for step in (3, 4):
        EDITS[edit](optimizer.state[p], p)
        train(optimizer, [step])
    assert torch.equal(moment_reference, optimizer.moments(p)[key])
    moment_reference.zero_()
    assert not optimizer.moments(p)[key].any()


def capture_step(optimizer_class):
    (p,) = make_params([5000], "cuda")
    optimizer = train(optimizer_class([p], state_format="int8", capturable=True), 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return optimizer, p, graph


def test_graph_replay_continues_from_an_edited_moment(cuda_device):
    optimizer, p, graph = capture_step(fo.FusedAdamW)
    optimizer.state[p]["exp_avg"].zero_()
    optimizer.state[p]["exp_avg_sq"].mul_(0.9999)
    before = optimizer.moments(p)
    graph.replay()
    assert compute_relative_error([optimizer.state[p]["exp_avg"]], [0.1 * p.grad]) < TOLERANCES["int8"]
    assert not torch.equal(optimizer.state[p]["exp_avg_sq"], before["exp_avg_sq"])


@pytest.mark.parametrize("name", COUPLED_ENCODINGS)
def test_an_edit_that_a_captured_graph_would_miss_raises(cuda_device, name):
    optimizer_class, key = COUPLED_ENCODINGS[name]
    optimizer, p, _ = capture_step(optimizer_class)
    before = take_snapshot(optimizer)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.state[p][key].zero_()
    assert_identical(take_snapshot(optimizer), before)


def test_user_defined_entries_keep_their_identity_when_state_is_converted():
    optimizer, _, _ = create_moment_and_plain_copy()
    (state,) = optimizer.state.values()
    user_entries = {
        "slow": torch.nn.Parameter(torch.ones(3)),
        "log": [torch.ones(2)],
        "old": copy.deepcopy(state["exp_avg"]),
    }
    state.update(user_entries)
    optimizer.param_groups[0]["state_format"] = "bf16"
    train(optimizer, [3])
    assert all(state[key] is user_entries[key] for key in ("slow", "log"))
    assert torch.equal(state["old"], user_entries["old"])


@pytest.mark.parametrize("state_format", ["int8", "dynamic8"])
def test_converting_a_moment_shared_by_two_parameters_copies_it(state_format):
    params = make_params([5000, 5000])
    optimizer = train(fo.FusedAdamW(params, state_format="fp16"), 3)
    first, second = optimizer.state.values()
    second["exp_avg"], initial = first["exp_avg"], first["exp_avg"].clone()
    optimizer.override(params[1], state_format=state_format)
    train(optimizer, [3])
    for p in params:
        assert (
            compute_relative_error([optimizer.state[p]["exp_avg"]], [initial.lerp(p.grad, 0.1)])
            < TOLERANCES[state_format]
        )


@pytest.mark.parametrize(("edit", "rows"), [("zero_rows", slice(40)), ("assign_zeros", slice(None))])
def test_zeroing_quantized_state_resets_only_those_rows(edit, rows):
    (p,) = make_params([(2000, 3)])
    optimizer = train(fo.FusedAdamW([p], state_format="int8"), 20)
    expected = optimizer.moments(p)
    EDITS[edit](optimizer.state[p], p)
    for key, actual in optimizer.moments(p).items():
        expected[key][rows] = 0
        assert (actual - expected[key]).norm() <= TOLERANCES["int8"] * expected[key].norm()
    assert train(optimizer, [20]).fp32_weights()[0].isfinite().all()
