"""Work that one stream queues is complete before another stream consumes it.

The emulator exposes a missing wait by itself. On a real GPU, `delay_current_stream` does.
"""

import copy
import io
from functools import partial

import pytest
import torch

import fused_optim as fo
from fused_optim.compat import transformer_engine
from fused_optim.distributed import shard_reduction
from tests.support.assertions import assert_identical
from tests.support.training import clone_params, get_params, make_params, set_grads, take_snapshot, train

pytestmark = pytest.mark.usefixtures("cuda_device")

SHAPES = [(64, 128)] * 2


def delay_current_stream():
    torch.cuda._sleep(10**8)


def create_side_stream():
    """Fills the stream's cached blocks with a sentinel. They also avoid cudaMalloc, which may synchronize."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        blocks = [torch.full((size,), 7.0, device="cuda") for size in [8192] * 32 + [2**20] + [1] * 32]
    torch.cuda.synchronize()
    del blocks
    return stream


def create_loaded_optimizer(source, checkpoint, create_optimizer=fo.FusedAdamW):
    optimizer = create_optimizer(clone_params(get_params(source)))
    optimizer.load_state_dict(checkpoint)
    set_grads(get_params(optimizer), 1)
    return optimizer


def step_sparsely(optimizer):
    for param in get_params(optimizer):
        indices = torch.arange(1, 3, device="cuda")[None]
        param.grad = torch.sparse_coo_tensor(
            indices, param.grad[:2], param.shape, is_coalesced=True, check_invariants=False
        )
    optimizer.step()


def edit_quantized_moment(optimizer):
    optimizer.state[get_params(optimizer)[0]]["exp_avg"][:2].zero_()


def set_unscaled_state(optimizer):
    param = get_params(optimizer)[0]
    optimizer.set_scaled_state(param, "exp_avg", param.grad)


FIRST_WRITES = {
    "step": (fo.FusedAdamW, lambda optimizer: optimizer.step()),
    "step with an EMA": (partial(fo.FusedAdamW, ema_decay=0.9), lambda optimizer: optimizer.step()),
    "sparse step": (fo.FusedAdagrad, step_sparsely),
    "moment edit": (partial(fo.FusedAdamW, state_format="int8"), edit_quantized_moment),
    "set_scaled_state": (transformer_engine.FusedAdam, set_unscaled_state),
}


@pytest.mark.parametrize("name", FIRST_WRITES)
def test_loaded_state_is_materialized_before_a_side_stream_uses_it(name):
    create_optimizer, write_state = FIRST_WRITES[name]
    source = train(create_optimizer(make_params(SHAPES, "cuda")), 1)
    checkpoint = copy.deepcopy(source.state_dict())
    original = copy.deepcopy(checkpoint)
    expected, actual = (create_loaded_optimizer(source, checkpoint, create_optimizer) for _ in range(2))
    write_state(expected)
    stream = create_side_stream()
    delay_current_stream()
    with torch.cuda.stream(stream):
        write_state(actual)
    torch.cuda.synchronize()
    assert_identical(take_snapshot(actual), take_snapshot(expected))
    assert_identical(checkpoint, original)


def test_an_optimizer_whose_state_was_loaded_elsewhere_steps_on_a_side_stream():
    expected, source = (train(fo.FusedAdamW(make_params(SHAPES, "cuda")), 1) for _ in range(2))
    loaded, before = create_loaded_optimizer(source, source.state_dict()), take_snapshot(expected)
    expected.step()
    stream = create_side_stream()
    delay_current_stream()
    with torch.cuda.stream(stream):
        source.step()
    torch.cuda.synchronize()
    assert_identical([take_snapshot(source), take_snapshot(loaded)], [take_snapshot(expected), before])


def test_the_checkpoint_can_be_overwritten_on_another_stream_right_after_the_first_step():
    source = train(fo.FusedAdamW(make_params(SHAPES, "cuda")), 1)
    checkpoint = copy.deepcopy(source.state_dict())
    optimizer = create_loaded_optimizer(source, checkpoint)
    stream = create_side_stream()
    delay_current_stream()
    optimizer.step()
    with torch.cuda.stream(stream):
        for state in checkpoint["state"].values():
            state["exp_avg"].zero_()
    torch.cuda.synchronize()
    assert_identical(take_snapshot(optimizer), take_snapshot(train(source, [1])))


@pytest.mark.parametrize("saves_first", [False, True])
def test_loaded_state_is_materialized_on_its_own_gpu(saves_first):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    source = train(fo.FusedAdamW(make_params(SHAPES, "cuda:1")), 1)
    checkpoint = copy.deepcopy(source.state_dict())
    optimizer = create_loaded_optimizer(source, checkpoint)
    if saves_first:
        torch.save(optimizer.state_dict(), io.BytesIO())
    optimizer.step()
    devices = {tensor.untyped_storage().device for state in optimizer.state.values() for tensor in state.values()}
    assert devices == {torch.device("cuda:1")}
    assert_identical(take_snapshot(optimizer), take_snapshot(train(source, [1])))


def test_loading_is_complete_when_it_returns():
    source, optimizer = (train(fo.FusedAdamW(make_params(SHAPES, "cuda"), capturable=True), 1) for _ in range(2))
    with torch.cuda.stream(stream := create_side_stream()):
        optimizer.load_state_dict(source.state_dict())
    assert stream.query()
    assert_identical(take_snapshot(train(optimizer, [1])), take_snapshot(train(source, [1])))


def test_state_that_a_step_converts_is_not_reused_before_the_conversion_has_run():
    expected, actual = (train(fo.FusedAdamW(make_params(SHAPES, "cuda")), 1) for _ in range(2))
    for optimizer in (expected, actual):
        optimizer.param_groups[0]["state_format"] = "int8"
    expected.step()
    with torch.cuda.stream(create_side_stream()):
        old_addresses = {state["exp_avg"].data_ptr() for state in actual.state.values()}
        delay_current_stream()
        actual.step()
    new_tensors = [torch.zeros(SHAPES[0], device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    assert_identical(take_snapshot(actual), take_snapshot(expected))
    assert old_addresses.isdisjoint(tensor.data_ptr() for tensor in new_tensors)


@pytest.mark.parametrize("bucket_bytes", [0, None])
def test_a_bucket_waits_for_the_lr_that_another_stream_has_written(bucket_bytes):
    """Backward reaches `first` on one stream, which begins the step, and then `second` on another."""
    first, second = (torch.zeros(4, device="cuda", requires_grad=True) for _ in range(2))
    optimizer = fo.FusedSGD([first, second], lr=1.0, capturable=True)
    first.register_post_accumulate_grad_hook(lambda _: delay_current_stream())
    optimizer.step_in_backward(bucket_bytes=bucket_bytes)
    streams = create_side_stream(), create_side_stream()
    for lr in (1.0, 2.0, 4.0):
        optimizer.param_groups[0]["lr"] = lr
        outputs = []
        for param, stream in zip((second, first), streams, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(param.view(2, 2))
        gradients = [torch.ones(2, 2, device="cuda") for _ in outputs]
        torch.cuda.synchronize()
        torch.autograd.backward(outputs, gradients)
        optimizer.step()
        torch.cuda.synchronize()
    assert first.tolist() == second.tolist() == [-7] * 4


def test_cached_indices_are_complete_on_a_second_stream():
    slots, device = ((3, 5, 0.375), (4, 6, 0.625)), torch.device("cuda", 0)
    producer, consumer = create_side_stream(), create_side_stream()
    with torch.cuda.stream(producer):
        delay_current_stream()
        shard_reduction._get_slot_tensors(slots, device)
    with torch.cuda.stream(consumer):
        assert shard_reduction._get_slot_tensors(slots, device)[2].tolist() == [[0.375], [0.625]]
