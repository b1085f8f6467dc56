"""Users' rules that call matrix functions, in one process."""

import copy
import os
import signal
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fused_optim as fo
from fused_optim.step.matrix import chunks
from mta import RuleError, sum_over_all
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.formats import QUANTIZED_FORMATS
from tests.support.matrix_rules import MATRIX_RULES, LowRank, OneSided, permute_, project, train_eagerly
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

SHAPES = [(5, 7), (9,), (5, 7), (12, 33), (5, 7), (4, 3, 2), (7, 5)]


def create_optimizer_class(function, **state_kinds):
    return type("Custom", (fo.FusedOptimizer,), {"rule": staticmethod(function), "state_kinds": state_kinds})


@pytest.mark.parametrize("optimizer_class", MATRIX_RULES)
@pytest.mark.parametrize("chunk_bytes", [2**20, 600])
def test_a_rule_matches_its_eager_run(optimizer_class, chunk_bytes, monkeypatch):
    """The third parameter misses a step, so it leaves the stack of its equals."""
    monkeypatch.setitem(chunks.MAX_CHUNK_BYTES, "cpu", chunk_bytes)
    params, grads = make_params(SHAPES), [[] for _ in SHAPES]
    initial, optimizer = clone_params(params), optimizer_class(params, max_grad_norm=5.0)
    for step in range(6):
        set_grads(params, step)
        if step == 2:
            params[2].grad = None
        optimizer.step()
        assert_close([optimizer.grad_norm], [torch.nn.utils.clip_grad_norm_(params, 5.0)])
        for history, param in zip(grads, params, strict=True):
            history += [] if param.grad is None else [param.grad]
    assert_close(params, [train_eagerly(optimizer_class, *pair) for pair in zip(initial, grads, strict=True)])


def test_a_gpu_matches_the_cpu(cuda_device):
    on_gpu, on_cpu = (train(LowRank(make_params(SHAPES, each), max_grad_norm=5.0), 3) for each in ("cuda", "cpu"))
    assert_close(get_params(on_gpu), get_params(on_cpu))


def test_equal_matrices_share_a_call_unless_a_keyword_differs():
    calls = []

    @fo.matrix_function
    def record(stack, *, factor, mode):
        calls.append((tuple(stack.shape), factor, mode))
        return stack

    optimizer_class = create_optimizer_class(lambda g, p, state, *, k=1: record(g, factor=2 * k, mode=("a", k > 1)))
    params = make_params([(3, 4)] * 5)
    groups = [{"params": params[:2]}, {"params": params[2:4], "lr": 0.5}, {"params": params[4:], "k": 3}]
    train(optimizer_class(groups, lr=0.1), 1)
    assert calls == [((4, 3, 4), 2, ("a", False)), ((1, 3, 4), 6, ("a", True))]
    assert type(calls[0][1]) is int


def test_unequal_small_matrices_share_a_padded_call():
    calls = []

    @fo.matrix_function(allows_padding=True)
    def cube(stack, *, shapes):
        calls.append((tuple(stack.shape), list(shapes)))
        return stack @ stack.mT @ stack

    params = make_params([(5, 9), (7, 16), (5, 9), (70, 70)])
    initial = clone_params(params)
    train(create_optimizer_class(lambda g, p, state: cube(g))(params, lr=1e-3), 1)
    assert calls == [((1, 70, 70), [(1, 70, 70)]), ((3, 8, 16), [(2, 5, 9), (1, 7, 16)])]
    assert_close(params, [x - 1e-3 * p.grad @ p.grad.T @ p.grad for x, p in zip(initial, params, strict=True)])


def test_get_matrix_shape_makes_stacks_and_takes_vectors():
    class Stacked(OneSided):
        @staticmethod
        def get_matrix_shape(shape, settings):
            return shape[-2:]

    (experts,), separate = make_params([(3, 4, 6)]), clone_params(make_params([(3, 4, 6)])[0])
    stacked, reference = Stacked([experts]), OneSided(separate)
    for step in range(4):
        train(stacked, [step])
        for param, grad in zip(separate, experts.grad, strict=True):
            param.grad = grad
        reference.step()
    assert_close([experts], separate)
    assert stacked.state[experts]["root"].shape == (3, 4, 4)

    flip = fo.matrix_function(lambda stack: stack.flip(1))
    optimizer_class = create_optimizer_class(lambda g, p, state: flip(g))
    optimizer_class.get_matrix_shape = staticmethod(lambda shape, _: shape)
    vector = torch.zeros(8)[::2]
    train(optimizer_class([vector], lr=1.0), 1)
    assert torch.equal(vector, -vector.grad.flip(0))


@pytest.mark.parametrize("optimizer_class", MATRIX_RULES)
@pytest.mark.parametrize("is_first_step", [False, True])
def test_a_skipped_step_changes_nothing(optimizer_class, is_first_step):
    optimizer, expected = (
        train(optimizer_class(make_params(SHAPES), skip_nonfinite=True), 0 if is_first_step else 2) for _ in range(2)
    )
    set_grads(params := get_params(optimizer), 9)
    params[3].grad[0, 0] = torch.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_identical(take_snapshot(train(optimizer, [2, 3])), take_snapshot(train(expected, [2, 3])))


@pytest.mark.parametrize("option", ["skip_nonfinite", "skip_nonfinite_tensors"])
def test_a_function_without_state_gets_zeros_for_a_skipped_matrix(option):
    seen = []
    record = fo.matrix_function(lambda stack: seen.append(stack.clone()) or stack)
    weight = torch.ones(3, 3)
    weight.grad = torch.full((3, 3), torch.nan)
    create_optimizer_class(lambda g, p, state: record(g))([weight], lr=1.0, **{option: True}).step()
    assert_identical([*seen, weight], [torch.zeros(1, 3, 3), torch.ones(3, 3)])


@pytest.mark.parametrize("state_format", ["fp32", *QUANTIZED_FORMATS])
def test_moments_with_their_own_shape_take_every_format_and_resume_exactly(state_format):
    def create_optimizer(params, name=state_format):
        return LowRank(params, rank=11, state_format=name, min_quantized_size=200)

    shapes = [(33, 40), (33, 40), (12, 20), (9,)]
    first, exact = (train(create_optimizer(make_params(shapes), name), 5) for name in (state_format, "fp32"))
    moments = [list(each.moments(get_params(each)[0]).values()) for each in (first, exact)]
    assert compute_relative_error(*moments) <= {"fp32": 0, "int4": 0.25, "fp8_e5m2": 0.2}.get(state_format, 0.1)
    saved_bytes = sum(tensor.nbytes for tensor in get_saved_state(first).values())
    assert state_format == "fp32" or saved_bytes < 2 * 33 * 11 * 2.2
    assert first.state_dict()["state"][0].keys() == first.state[get_params(first)[0]].keys()

    resumed, converted = (create_optimizer(clone_params(get_params(first)), name) for name in (state_format, "fp32"))
    for optimizer in (resumed, converted):
        optimizer.load_state_dict(save_and_load(first.state_dict()))
    assert_identical(list(converted.moments(get_params(converted)[0]).values()), moments[0])
    for other in (resumed, copy.deepcopy(first)):
        assert_identical(take_snapshot(train(other, [5, 6])), take_snapshot(train(copy.deepcopy(first), [5, 6])))


def test_training_does_not_change_the_loaded_dict():
    saved = save_and_load(train(OneSided(make_params([(40, 50)])), 2).state_dict())
    expected, optimizer = copy.deepcopy(saved), OneSided(make_params([(40, 50)]))
    optimizer.load_state_dict(saved)
    train(optimizer, 3)
    assert_identical(saved, expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("root"), "lacks 'root'"),
        (lambda state: state["root"].fill_(torch.nan), "'root' holds NaN"),
        (lambda state: state.update(root=torch.ones(7, 7)), r"'root'\] has shape \(7, 7\); expected \(5, 5\)"),
    ],
)
def test_a_damaged_checkpoint_raises(damage, message):
    saved = save_and_load((optimizer := train(OneSided(make_params([(5, 7)])), 1)).state_dict())
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)


def test_edited_state_is_used():
    edited, expected = (train(LowRank(make_params([(70, 70)]), rank=64, state_format="int8"), 2) for _ in range(2))
    (state,), (expected_state,) = edited.state.values(), expected.state.values()
    state["mean"], state["square"] = torch.zeros(70, 64, dtype=torch.float64), state["square"].clone()
    expected_state["mean"].zero_()
    assert_identical(take_snapshot(train(edited, [2])), take_snapshot(train(expected, [2])))
    del state["mean"]
    assert train(edited, [3]).moments(get_params(edited)[0])["mean"].any()


@pytest.mark.parametrize("optimizer_class", MATRIX_RULES)
def test_stepping_in_backward_matches_ordinary_steps(optimizer_class):
    options = {"state_format": "int8", "min_quantized_size": 0}
    in_backward, ordinary = (optimizer_class(make_params(SHAPES), **options) for _ in range(2))
    in_backward.step_in_backward(bucket_bytes=200)
    for optimizer in [in_backward, ordinary] * 3:
        sum(param.sin().sum() for param in get_params(optimizer)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(get_params(in_backward), get_params(ordinary))


class LargestAllocation(TorchDispatchMode):
    byte_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.byte_count = max(self.byte_count, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("count", [8, 80])
def test_scratch_memory_does_not_grow_with_the_number_of_matrices(count, monkeypatch):
    monkeypatch.setitem(chunks.MAX_CHUNK_BYTES, "cpu", 2**16)
    optimizer = train(fo.FusedMuon(make_params([(64, 128)] * count), ns_dtype="bf16"), 1)
    with LargestAllocation() as largest:
        optimizer.step()
    assert largest.byte_count == 2**16


def test_the_stacked_state_counts_as_scratch_memory(monkeypatch):
    """Each covariance has 32 times the elements of its parameter."""
    monkeypatch.setitem(chunks.MAX_CHUNK_BYTES, "cpu", 2**17)
    optimizer = train(OneSided(make_params([(64, 2)] * 40)), 1)
    with LargestAllocation() as largest:
        optimizer.step()
    assert largest.byte_count <= 2**17


@pytest.mark.parametrize("optimizer_class", [fo.FusedMuon, OneSided])
def test_ctrl_c_takes_effect_after_the_last_chunk(optimizer_class, monkeypatch):
    monkeypatch.setitem(chunks.MAX_CHUNK_BYTES, "cpu", 1)
    interrupted, expected = (train(optimizer_class(make_params([(6, 8)] * 4)), 1) for _ in range(2))
    signals, run_round = iter([False, True]), fo.matrix.evaluation.StackEvaluator.run_round

    def interrupt_once(*arguments):
        if next(signals, False):
            os.kill(os.getpid(), signal.SIGINT)
        run_round(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        mock.patch.object(fo.matrix.evaluation.StackEvaluator, "run_round", interrupt_once),
        pytest.raises(KeyboardInterrupt),
    ):
        train(interrupted, [1])
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert_identical(take_snapshot(interrupted), take_snapshot(train(expected, [1])))


def test_an_exception_in_a_function_leaves_its_chunk_and_the_other_parameters():
    optimizer = train(LowRank(make_params(SHAPES)), 2)
    before = take_snapshot(optimizer)
    with (
        mock.patch.object(torch.Tensor, "tanh", side_effect=[torch.zeros(1, 3, 33), MemoryError]),
        pytest.raises(MemoryError),
    ):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), before)


def assign_gradient(grad, param, state):
    state.own = grad
    return permute_(grad)


def assign_another_shape(grad, param, state):
    state.own = project(grad, rank=3)
    return grad


def unpack_one_result(grad, param, state):
    first, second = permute_(grad)
    return first + second


INVALID_RULES = {
    "computed only by matrix functions": assign_gradient,
    "only a matrix function can reduce it": lambda grad, param, state: permute_(grad) * state.own.norm(),
    "or combine it with": lambda grad, param, state: permute_(grad * state.own),
    "can depend only on hyperparameters": lambda grad, param, state: project(grad, rank=grad.norm()),
    "unpack the results": lambda grad, param, state: sum(permute_(grad)),
    "cannot use sum_over_all": lambda grad, param, state: permute_(grad) / sum_over_all(grad),
    r"project returned shape \(1, 5, 3\).*expected \(1, 5, 7\)": lambda grad, param, state: project(grad, rank=3),
    r"has shape \(5, 3\), state.own has shape \(5, 5\)": assign_another_shape,
    "returned 1 values, but the rule expects 2": unpack_one_result,
}


@pytest.mark.parametrize("message", INVALID_RULES)
def test_an_invalid_rule_raises_before_any_write(message):
    optimizer_class = create_optimizer_class(INVALID_RULES[message], own=fo.StateKind("matrix", shape=("rows", "rows")))
    params = make_params([(5, 7)])
    with pytest.raises(RuleError, match=message):
        train(optimizer_class(params, lr=0.1), 1)
    assert_identical(params, make_params([(5, 7)]))


@pytest.mark.parametrize(
    "kind", ["matrix", fo.StateKind("row", shape=("rows",)), fo.StateKind("matrix", shape=("rows", "unknown"))]
)
def test_an_invalid_shape_raises(kind):
    with pytest.raises(ValueError, match=r"state_kinds\['own'\] has"):
        create_optimizer_class(lambda grad, param, state: grad, own=kind)(make_params([3]), lr=0.1)


@pytest.mark.parametrize(
    ("optimizer_class", "shape", "options", "message"),
    [
        (create_optimizer_class(lambda grad, param, state: permute_(grad)), (5,), {}, r"\[0\]: .*two dimensions"),
        (LowRank, (5, 7), {"rank": -1}, r"would have shape \(5, -1\)"),
        (LowRank, (5, 7), {"rank": 10**12}, "rank|memory"),
        (OneSided, (5, 7), {"skip_nonfinite_tensors": True}, "skip_nonfinite=True"),
    ],
)
def test_an_unsupported_parameter_or_setting_raises(optimizer_class, shape, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        train(optimizer_class(params := make_params([shape]), lr=0.1, **options), 1)
    assert_identical(params, make_params([shape]))


def test_a_graph_cannot_capture_a_rule_that_reads_the_step(cuda_device):
    optimizer = train(LowRank(make_params(SHAPES, "cuda"), max_grad_norm=5.0, capturable=True), 1)
    with (
        pytest.raises(RuntimeError, match="host reads the step count for project"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


@pytest.mark.parametrize("as_matrices", ["stack", "flatten"])
def test_hyperball_moves_each_matrix_on_its_sphere(as_matrices):
    (weight,), direction = make_params([(3, 20, 30)]), torch.zeros(3, 20, 30)
    before, dims = weight.detach().clone(), (1, 2) if as_matrices == "stack" else (0, 1, 2)
    train(fo.FusedMuon([weight], lr=0.1, hyperball=True, as_matrices=as_matrices), 1)
    train(fo.FusedMuon([direction], lr=1.0, as_matrices=as_matrices), 1)
    radius = torch.linalg.vector_norm(before, dim=dims, keepdim=True)
    moved = before + 0.1 * radius * direction / torch.linalg.vector_norm(direction, dim=dims, keepdim=True)
    assert_close([weight], [radius * moved / torch.linalg.vector_norm(moved, dim=dims, keepdim=True)])
    zeros = train(fo.FusedMuon([torch.zeros(3, 20, 30)], lr=1.0, hyperball=True, as_matrices=as_matrices), 1)
    assert_close(get_params(zeros), [direction])
