"""Sparse gradients, against torch's SGD and Adagrad and against the fused step on the dense gradient."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fused_optim as fo
from fused_optim.compat.apex.optimizers import FusedAdagrad as ApexAdagrad
from fused_optim.compat.apex.optimizers import FusedSGD as ApexSGD
from tests.support.assertions import assert_close, assert_identical
from tests.support.process_launcher import run_on_ranks
from tests.support.training import clone_params, get_params, make_params, save_and_load, take_snapshot

ROWS, WIDTH = 300, 16
TORCH_CLASSES = {fo.FusedSGD: torch.optim.SGD, fo.FusedAdagrad: torch.optim.Adagrad}
SGD_WITH_MOMENTUM = partial(fo.FusedSGD, momentum=0.9)


def create_params(device="cpu", dtype=torch.float32):
    """Returns an embedding table between two parameters that get dense gradients."""
    return make_params([5, (ROWS, WIDTH), (3, 4)], device, dtype)


def set_grads(params, step, is_dense=False, size=1.0):
    """Sets multiples of 1/8, whose sums are exact in any order and dtype. Some row indices repeat."""
    generator = torch.Generator().manual_seed(step)
    for param in params:
        shape = (40, WIDTH) if len(param) == ROWS else param.shape
        grad = (torch.randint(-8, 9, shape, generator=generator) * size / 8).to(param.dtype)
        if len(param) == ROWS:
            rows = torch.randint(60, (1, 40), generator=generator) * 5
            grad = torch.sparse_coo_tensor(rows, grad, param.shape, check_invariants=True)
        param.grad = (grad.to_dense() if is_dense else grad).to(param.device)


def train(optimizer, steps=range(4), **gradients):
    for step in steps:
        set_grads(get_params(optimizer), step, **gradients)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("optimizer_class", "settings"),
    [
        (fo.FusedSGD, {}),
        (fo.FusedSGD, {"momentum": 0.9, "dampening": 0.3}),
        (fo.FusedSGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
        (fo.FusedAdagrad, {}),
        (fo.FusedAdagrad, {"lr_decay": 0.5, "initial_accumulator_value": 0.1, "maximize": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant", "ignore:Validating sparse")
def test_steps_and_checkpoints_match_torch(optimizer_class, settings):
    fused, reference = (
        train(each(create_params(), lr=0.1, **settings)) for each in (optimizer_class, TORCH_CLASSES[optimizer_class])
    )
    assert_close(get_params(fused), get_params(reference))
    fused_resumed, reference_resumed = (
        optimizer_class(clone_params(get_params(reference))),
        TORCH_CLASSES[optimizer_class](clone_params(get_params(fused))),
    )
    fused_resumed.load_state_dict(save_and_load(reference.state_dict()))
    reference_resumed.load_state_dict(save_and_load(fused.state_dict()))
    expected = get_params(train(reference, range(4, 7)))
    assert_close(get_params(train(fused_resumed, range(4, 7))), expected)
    # torch's Nesterov step cannot add the dense momentum buffer to a sparse gradient.
    assert_close(get_params(train(reference_resumed, range(4, 7), is_dense="nesterov" in settings)), expected)


@pytest.mark.parametrize("optimizer_class", TORCH_CLASSES)
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_embedding_training_matches_torch(optimizer_class, in_backward):
    models = [nn.Sequential(nn.EmbeddingBag(ROWS, WIDTH, sparse=True), nn.Linear(WIDTH, 2))]
    models.append(copy.deepcopy(models[0]))
    optimizers = [
        each(model.parameters(), lr=0.1)
        for each, model in zip((optimizer_class, TORCH_CLASSES[optimizer_class]), models, strict=True)
    ]
    optimizers[0].step_in_backward(in_backward, bucket_bytes=0)
    for tokens in torch.randint(30, (3, 4, 6)):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(tokens).square().sum().backward()
            optimizer.step()
    assert_close(models[0].parameters(), models[1].parameters())


class UpdatesEveryRow(fo.FusedAdagrad):
    @staticmethod
    def rule(grad, param, state):
        return grad + state.sum.add_(1) * param


@pytest.mark.parametrize(
    ("optimizer_class", "dtype", "options"),
    [
        (fo.FusedAdagrad, torch.bfloat16, {}),
        (fo.FusedAdagrad, torch.float16, {"max_grad_norm": 1.0}),
        (fo.FusedAdagrad, torch.complex64, {}),
        (fo.FusedAdagrad, torch.float32, {"state_format": "int8"}),
        (fo.FusedAdagrad, torch.float32, {"weight_decay": 0.1}),
        (fo.FusedAdagrad, torch.float32, {"ema_decay": 0.5}),
        (fo.FusedSGD, torch.float32, {"max_grad_norm": 1.0}),
        (fo.FusedSGD, torch.float32, {"max_unorm": 0.01}),
        (fo.FusedSGD, torch.float32, {"cautious": True}),
        (fo.FusedSGD, torch.float32, {"percentile_clipping": 5}),
        (fo.FusedSGD, torch.bfloat16, {"momentum": 0.9, "max_grad_norm": 1.0}),
        (fo.FusedSGD, torch.float32, {"momentum": 0.9, "weight_decay": 0.1}),
        (ApexSGD, torch.float32, {"momentum": 0.9}),
        (ApexAdagrad, torch.float32, {}),
        (UpdatesEveryRow, torch.float32, {}),
    ],
)
def test_a_sparse_gradient_matches_its_dense_equivalent(optimizer_class, dtype, options):
    sparse, dense = (
        train(optimizer_class(create_params(dtype=dtype), lr=0.1, **options), is_dense=each) for each in (False, True)
    )
    assert_identical(take_snapshot(sparse), take_snapshot(dense))
    assert sparse.grad_norm == dense.grad_norm


def test_bf16_state_keeps_its_format_and_approximates_fp32_state():
    bf16, fp32 = (train(fo.FusedAdagrad(create_params(), state_format=each)) for each in ("bf16", "fp32"))
    sums = [each.state[get_params(each)[1]]["sum"] for each in (bf16, fp32)]
    assert sums[0].dtype == torch.bfloat16
    assert_close(sums[:1], sums[1:], rtol=4 * 2**-7, atol=0)  # Four steps, each rounded by up to an ulp.


def test_the_momentum_layout_follows_the_gradient_layout():
    fused, reference = (
        optimizer_class(create_params(), lr=0.1, momentum=0.9) for optimizer_class in (fo.FusedSGD, torch.optim.SGD)
    )
    table, reference_table = get_params(fused)[1], get_params(reference)[1]
    for step, is_dense in enumerate([False, False, True, False, False]):
        with torch.inference_mode(step == 3):
            train(fused, [step], is_dense=is_dense)
        train(reference, [step], is_dense=True)
        assert fused.state[table]["momentum_buffer"].is_sparse != is_dense
        assert_close(fused.moments(table).values(), [reference.state[reference_table]["momentum_buffer"]])
    assert_close(get_params(fused), get_params(reference))
    assert_identical(take_snapshot(train(copy.deepcopy(fused))), take_snapshot(train(fused)))


@pytest.mark.parametrize("optimizer_class", [*TORCH_CLASSES, SGD_WITH_MOMENTUM])
@pytest.mark.parametrize(
    "make_sparse",
    [
        lambda grad: grad.to_sparse(),
        lambda grad: grad.to_sparse(1),
        lambda grad: torch.sparse_coo_tensor(torch.empty(0, 1), grad[None], grad.shape, check_invariants=True),
        lambda grad: torch.zeros_like(grad).to_sparse(1),
    ],
    ids=["elements", "rows", "whole", "empty"],
)
def test_any_number_of_sparse_dimensions_on_a_transposed_weight(optimizer_class, make_sparse):
    sparse, dense = (optimizer_class([torch.ones(5, 7).T], lr=0.1) for _ in range(2))
    for grad in torch.randn(2, 7, 5).relu():
        get_params(sparse)[0].grad, get_params(dense)[0].grad = make_sparse(grad), make_sparse(grad).to_dense()
        sparse.step()
        dense.step()
    assert_identical(take_snapshot(sparse), take_snapshot(dense))


class AllocationSizeRecorder(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and not func._schema.is_mutable:
            sizes = (each.numel() for each in tree_leaves(result) if torch.is_tensor(each) and not each.is_sparse)
            self.max_numel = max(self.max_numel, *sizes, 0)
        return result


@pytest.mark.parametrize("optimizer_class", [*TORCH_CLASSES, SGD_WITH_MOMENTUM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_allocates_only_for_rows_that_have_had_a_gradient(optimizer_class, dtype):
    optimizer = train(optimizer_class(create_params(dtype=dtype), max_grad_norm=1.0), range(1))
    set_grads(get_params(optimizer), 1)
    with AllocationSizeRecorder() as mode:
        optimizer.step()
    # A step on the whole table would need a dense gradient of its size.
    assert 0 < mode.max_numel <= 60 * WIDTH < ROWS * WIDTH


@pytest.mark.parametrize("optimizer_class", TORCH_CLASSES)
def test_clipping_counts_each_row_once(optimizer_class):
    reference, fused, clipped_separately = (
        TORCH_CLASSES[optimizer_class](create_params()),
        optimizer_class(create_params(), max_grad_norm=0.5),
        optimizer_class(create_params()),
    )
    for step in range(3):
        set_grads(get_params(reference), step, is_dense=True)
        norm = torch.nn.utils.clip_grad_norm_(get_params(reference), 0.5)
        reference.step()
        set_grads(get_params(clipped_separately), step)
        assert_close(
            [fo.clip_grad_norm_(get_params(clipped_separately), 0.5), train(fused, [step]).grad_norm], [norm, norm]
        )
        clipped_separately.step()
    assert_close(get_params(fused), get_params(reference))
    assert_close(get_params(clipped_separately), get_params(reference))


@pytest.mark.parametrize("option", ["skip_nonfinite", "skip_nonfinite_tensors"])
@pytest.mark.parametrize("factory", [fo.FusedAdagrad, SGD_WITH_MOMENTUM])
def test_a_nonfinite_sparse_gradient_is_skipped(factory, option):
    optimizer = train(factory(params := create_params(), **{option: True}))
    before = take_snapshot(optimizer)
    params[1].grad._values()[7, 3] = math.nan
    optimizer.step()
    if option == "skip_nonfinite":
        assert optimizer.step_skipped
        assert_identical(take_snapshot(optimizer), before)
    else:
        assert list(map(id, optimizer.skipped_params())) == [id(params[1])]
        assert_identical([part[1] for part in take_snapshot(optimizer)], [part[1] for part in before])


@pytest.mark.parametrize("scaler_class", [fo.GradScaler, torch.amp.GradScaler])
@pytest.mark.parametrize("is_coalesced", [False, True])
@pytest.mark.parametrize("factory", [fo.FusedAdagrad, SGD_WITH_MOMENTUM, partial(fo.FusedSGD, weight_decay=0.1)])
def test_a_grad_scaler_unscales_sparse_gradients_once(scaler_class, is_coalesced, factory):
    scaled, plain = (factory(create_params(dtype=torch.float16)) for _ in range(2))
    scaler, table = scaler_class("cpu", init_scale=64.0), get_params(scaled)[1]
    scaler.scale(torch.ones(()))
    set_grads(get_params(scaled), 0, size=64)
    table.grad = table.grad.coalesce() if is_coalesced else table.grad
    scaler.step(scaled)
    assert_identical(take_snapshot(scaled), take_snapshot(train(plain, [0])))
    assert_identical(table.grad.to_dense(), get_params(plain)[1].grad.to_dense())


def _resize_dense_param(params, state):
    params[2].data = torch.ones(7)


def _resize_state(params, state):
    state["sum"] = torch.zeros(len(params[1].grad.coalesce().values()), WIDTH)


def _set_index_out_of_range(params, state):
    params[1].grad._indices()[0, 0] = ROWS


def _make_weight_overlap(params, state):
    params[1].data = torch.ones(WIDTH).expand(ROWS, WIDTH)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (_resize_dense_param, "shape"),
        (_resize_state, "shape"),
        (_set_index_out_of_range, "range"),
        (_make_weight_overlap, "overlaps"),
    ],
)
def test_a_step_that_raises_changes_nothing(corrupt, message):
    optimizer = train(fo.FusedAdagrad(params := create_params()))
    corrupt(params, optimizer.state[params[1]])
    before = copy.deepcopy([[param.data for param in params], list(optimizer.state.values())])
    with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
        optimizer.step()
    assert_identical([[param.data for param in params], list(optimizer.state.values())], before)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_unsupported_optimizers_and_layouts_raise():
    with pytest.raises(RuntimeError, match=r"\['params'\]\[1\]\.grad has layout torch.sparse_coo"):
        train(fo.FusedLion(create_params()))
    (weight := torch.ones(2, 2)).grad = torch.ones(2, 2).to_sparse()
    (other := torch.ones(2, 2).to_sparse_csr()).grad = torch.ones(2, 2).to_sparse_csr()
    with pytest.raises(RuntimeError, match=r"\['params'\]\[1\] has layout torch.sparse_csr"):
        fo.FusedSGD([weight, other]).step()
    assert weight.eq(1).all()


def _step_pipeline_stage():
    params = make_params([(ROWS, WIDTH)], seed=torch.distributed.get_rank())
    return train(
        fo.FusedAdagrad(params, max_grad_norm=1.0, sharded_over="world"), [torch.distributed.get_rank()]
    ).grad_norm


def test_the_norm_across_ranks_includes_sparse_gradients():
    set_grads(first := make_params([(ROWS, WIDTH)]), 0, is_dense=True)
    set_grads(second := clone_params(first), 1, is_dense=True)
    assert_close(run_on_ranks(2, _step_pipeline_stage), [torch.cat([first[0].grad, second[0].grad]).norm()] * 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_over_a_sparse_momentum(tmp_path):
    model = nn.ParameterList(map(nn.Parameter, create_params()))
    optimizer = train(SGD_WITH_MOMENTUM(model.parameters()))
    saved = take_snapshot(optimizer)[1]
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    dcp.load(loaded := get_optimizer_state_dict(model, train(optimizer)), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, loaded)
    assert_identical(take_snapshot(optimizer)[1], saved)
