"""FSDP2, HSDP, tensor parallelism, DDP, FSDP1 and ZeroRedundancyOptimizer, against one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fused_optim as fo
from fused_optim.compat import msamp
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.optimizers import OPTIMIZERS
from tests.support.process_launcher import run_on_ranks
from tests.support.training import get_params, make_params, set_grads, take_snapshot

# Uneven shards, empty shards, and a size just above the threshold for quantizing.
SHAPES = [(65, 129), (1, 8), (66, 64), (5,)]


def gather_tensors(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach() for t in tensors]


def shard_params(tensors, mesh, placements):
    return [nn.Parameter(distribute_tensor(t.detach(), mesh, placements, src_data_rank=None)) for t in tensors]


def set_sharded_grads(params, step):
    plain = [torch.empty(p.shape, dtype=p.dtype) for p in params]
    set_grads(plain, step, 1 + step % 3)
    for p, source in zip(params, plain, strict=True):
        p.grad = (
            distribute_tensor(source.grad, p.device_mesh, p.placements, src_data_rank=None)
            if isinstance(p, DTensor)
            else source.grad
        )


def train_sharded(optimizer, steps):
    for step in steps:
        set_sharded_grads(get_params(optimizer), step)
        optimizer.step()
    return optimizer


def _check_optimizers_match_one_process(shape, placements):
    mesh = init_device_mesh("cpu", shape)
    shapes = SHAPES[:3] if Shard(1) in placements else SHAPES
    # test_kinds_across_ranks.py covers the kinds of state that only the later entries have.
    for name, factory in list(OPTIMIZERS.items())[:8]:
        for dtype, options, tolerance in (
            (torch.float32, {"max_grad_norm": 100.0, "percentile_clipping": 50, "max_unorm": 0.5}, 1e-5),
            (torch.bfloat16, {"norm_type": 0} if name == "novograd" else {}, 1e-5),
            (torch.float16, {"state_format": "int8", "skip_nonfinite": True}, 0.15 if name == "lion" else 0.02),
            (torch.float32, {"state_format": "fp16", "block_wise": False}, 0.05 if name == "lion" else 1e-3),
        ):
            initial_params = make_params(shapes, dtype=dtype)
            fused = train_sharded(
                factory(shard_params(copy.deepcopy(initial_params), mesh, placements), **options), range(4)
            )
            unsharded = train_sharded(
                factory(copy.deepcopy(initial_params), sharded_over="replicated", **options), range(4)
            )
            deltas = [
                [w - p.float() for w, p in zip(gather_tensors(optimizer.fp32_weights()), initial_params, strict=True)]
                for optimizer in (fused, unsharded)
            ]
            assert compute_relative_error(*deltas) < tolerance, (name, options)
            assert [set(fused.state[p]) for p in get_params(fused)] == [
                set(unsharded.state[p]) for p in get_params(unsharded)
            ]
            if unsharded.grad_norm is not None:
                assert_close([fused.grad_norm], [unsharded.grad_norm])


@pytest.mark.parametrize(
    ("shape", "placements"),
    [
        ((2,), [Shard(0)]),
        ((3,), [Shard(0)]),
        ((2, 2), [Replicate(), Shard(0)]),
        pytest.param((2, 2), [Shard(0), Shard(1)], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_every_optimizer_equals_one_process(shape, placements):
    run_on_ranks(math.prod(shape), _check_optimizers_match_one_process, shape, placements)


def make_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(129, 66), nn.Tanh(), nn.Linear(66, 64), nn.Tanh(), nn.Linear(64, 1))


def train_mlp(model, optimizer, batch_slice=slice(None), steps=4, dtype=torch.float32):
    for step in range(steps):
        x = torch.randn(12, 129, generator=torch.Generator().manual_seed(step)).to(dtype)[batch_slice]
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


OPTIONS = {"lr": 0.01, "eps": 1e-5, "max_grad_norm": 0.1}


def _train_wrapped_model(wrapper):
    model, rank, world_size = make_mlp(), dist.get_rank(), dist.get_world_size()
    batch_slice, mesh = slice(rank, None, world_size), init_device_mesh("cpu", (world_size,))
    if wrapper == "fsdp2":
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh)
        optimizer = fo.FusedAdamW(model.parameters(), **OPTIONS)
    elif wrapper == "tensor parallel":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        batch_slice, optimizer = slice(None), fo.FusedAdamW(model.parameters(), sharded_over="replicated", **OPTIONS)
    elif wrapper == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        optimizer = fo.FusedAdamW(model.parameters(), sharded_over=dist.group.WORLD, **OPTIONS)
        assert (
            copy.deepcopy(fo.FusedAdamW(make_params([1]), sharded_over=dist.group.WORLD)).sharded_over
            is dist.group.WORLD
        )
    elif wrapper == "zero redundancy":
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), fo.FusedAdamW, **OPTIONS)
        optimizer.optim.sharded_over = dist.group.WORLD
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        with pytest.raises(ValueError, match='sharded_over="replicated"'):
            train_mlp(model, fo.FusedAdamW(model.parameters(), **OPTIONS), batch_slice)
        model.zero_grad()
        optimizer = fo.FusedAdamW(model.parameters(), sharded_over="replicated", **OPTIONS)
    train_mlp(model, optimizer, batch_slice)
    if wrapper == "fsdp1":
        with FullyShardedDataParallel.summon_full_params(model):
            return [p.detach().clone() for p in model.parameters()]
    return gather_tensors(model.parameters())


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("wrapper", ["fsdp2", "tensor parallel", "ddp", "fsdp1", "zero redundancy"])
def test_a_wrapped_model_equals_one_process_on_the_same_batch(world_size, wrapper):
    model = make_mlp()
    train_mlp(model, fo.FusedAdamW(model.parameters(), **OPTIONS))
    for params in run_on_ranks(world_size, _train_wrapped_model, wrapper):
        assert_close(params, model.parameters(), atol=1e-5)


def _train_replica():
    model = nn.parallel.DistributedDataParallel(make_mlp().bfloat16(), gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank())
    torch.set_num_threads(1 + dist.get_rank())
    optimizer = fo.FusedAdamW(
        model.parameters(), state_format="int8", stochastic_rounding=True, sharded_over="replicated", **OPTIONS
    )
    train_mlp(model, optimizer, slice(dist.get_rank(), None, 2), 8, torch.bfloat16)
    return take_snapshot(optimizer)


def test_replicas_stay_bit_identical():
    assert_identical(*run_on_ranks(2, _train_replica))


def _step_with_overflow_on_rank_0():
    rank, results = dist.get_rank(), []
    mesh, replica_mesh = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1))
    for make_tensors in (
        lambda: shard_params(make_params(SHAPES), mesh, [Shard(0)]),
        lambda: shard_params(make_params(SHAPES[1:2]), mesh, [Shard(0)]),  # Rank 1's shard is empty.
        lambda: shard_params(make_params(SHAPES), replica_mesh, [Replicate(), Shard(0)]),
        lambda: make_params(SHAPES),
        lambda: make_params(SHAPES)[: 4 * (rank == 0)],
    ):
        for optimizer_class, unscale_first in (
            (fo.FusedAdamW, False),
            (fo.FusedAdamW, True),
            (torch.optim.AdamW, False),
        ):
            params = make_tensors()
            optimizer, scaler = optimizer_class([{"params": params}]), fo.GradScaler("cpu", init_scale=8.0)
            before = copy.deepcopy(gather_tensors(params))
            scaler.scale(torch.ones(()))
            set_sharded_grads(params, 0)
            if rank == 0:
                grad = params[0].grad
                (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = math.inf
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert_identical(gather_tensors(params), before)
            results.append(scaler.get_scale())
    return results


def test_an_inf_on_one_rank_skips_the_step_on_all():
    assert run_on_ranks(2, _step_with_overflow_on_rank_0) == [[4.0] * 15] * 2


def _check_partial_gradients_and_collectives():
    mesh, calls = init_device_mesh("cpu", (2,)), []
    params = shard_params(make_params(SHAPES[:2]), mesh, [Shard(0)]) + shard_params(
        make_params([7]), mesh, [Replicate()]
    )
    plain = make_params([*SHAPES[:2], 7])
    plain[2].data.copy_(params[2].full_tensor())

    def set_all_grads():
        set_sharded_grads(params, 0)
        set_grads(plain, 0)
        params[2].grad = DTensor.from_local(plain[2].grad * (0.25, 0.75)[dist.get_rank()], mesh, [Partial()])

    set_all_grads()
    assert_close([fo.clip_grad_norm_(params, 1.0)], [torch.nn.utils.clip_grad_norm_(plain, 1.0)])
    assert_close(gather_tensors(p.grad for p in params), [p.grad for p in plain])
    set_all_grads()
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **kwargs: (
        calls.append(tensor.numel()) or all_reduce(tensor, *args, **kwargs)
    )
    fo.FusedSGD(params, lr=1.0, max_grad_norm=1.0).step()
    assert calls == [1]
    fo.FusedSGD(plain, lr=1.0, max_grad_norm=1.0, sharded_over="replicated").step()
    assert_close(gather_tensors(params), plain)


def test_partial_gradients_are_reduced_and_the_norm_takes_one_scalar_all_reduce():
    run_on_ranks(2, _check_partial_gradients_and_collectives)


def _train_fp8_layers():
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(
        msamp.LinearReplacer.replace(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))
    )
    optimizer = msamp.LBAdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(4, 8)).square().sum().backward()
        local_grad = model.module[0].weight.grad.float()
        optimizer.all_reduce_grads(model)
        averaged = model.module[0].weight.grad.float()
        optimizer.step()
        optimizer.zero_grad()
    return local_grad, averaged, model.state_dict()


def test_msamp_layers_under_ddp():
    first, second = run_on_ranks(2, _train_fp8_layers)
    assert_identical(first[1:], second[1:])
    assert compute_relative_error([first[1]], [(first[0] + second[0]) / 2]) < 0.05
