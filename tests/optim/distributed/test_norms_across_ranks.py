"""A norm over several ranks is exact, or the step raises on every rank before it writes."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import fused_optim as fo
from fused_optim.compat.apex import optimizers as apex
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.optim.distributed.test_distributed import (
    gather_tensors,
    make_mlp,
    set_sharded_grads,
    shard_params,
    train_mlp,
)
from tests.support.assertions import assert_close, assert_identical
from tests.support.process_launcher import run_on_ranks
from tests.support.training import get_params, make_params, save_and_load, set_grads, train

PER_TENSOR_NORM_OPTIMIZERS = [
    partial(fo.FusedLAMB, lr=0.01, weight_decay=0),
    partial(fo.FusedLARS, lr=10.0),
    partial(fo.FusedNovoGrad, lr=0.01),
    partial(fo.FusedNovoGrad, lr=0.01, norm_type=0),
    partial(fo.FusedSGD, lr=0.1, max_unorm=0.01),
    partial(fo.FusedSGD, lr=0.1, percentile_clipping=5),
]


def compute_global_grad_norm(*param_lists):
    return torch.cat(
        [grad.flatten() for params in param_lists for grad in gather_tensors(p.grad for p in params)]
    ).norm()


def attach_grads(params):
    set_sharded_grads(params, 0)
    return params


def check_ranks_with_missing_gradients():
    """A shard without a gradient is excluded from its tensor's norms, so here each shard steps independently."""
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    per_tensor_scale_optimizers = [
        partial(fo.FusedAdagrad, initial_accumulator_value=1.0, state_format="fp16", block_wise=False),
        partial(fo.FusedAdamW, state_format="fp16", block_wise=False),
    ]
    for factory in PER_TENSOR_NORM_OPTIMIZERS + per_tensor_scale_optimizers:
        for by_rank in (([0], [1]), ([0, 2], [1]), ([0, 1, 2], []), ([], [])):
            params = shard_params([torch.full((8,), value) for value in (1.0, 100.0, 5.0)], mesh, [Shard(0)])
            reference = [p.to_local().detach().clone() for p in params]
            optimizers = [factory(param_list, min_quantized_size=0) for param_list in (params, reference)]
            for step in range(2):
                set_sharded_grads(params, step)
                for index, (p, reference_param) in enumerate(zip(params, reference, strict=True)):
                    p.grad, reference_param.grad = (
                        (p.grad, p.grad.to_local()) if index in by_rank[rank] else (None, None)
                    )
                for optimizer in optimizers:
                    optimizer.step()
            assert_close([p.to_local() for p in params], reference)


def check_conversion_to_one_scale_when_one_rank_has_no_gradient():
    params = shard_params(make_params([(4, 64)]), init_device_mesh("cpu", (2,)), [Shard(0)])
    reference = [p.to_local().detach().clone() for p in params]
    optimizers = [fo.FusedAdamW(each, state_format="fp16", min_quantized_size=0) for each in (params, reference)]
    for step in range(3):
        set_sharded_grads(params, step)
        has_gradient = step != 1 or dist.get_rank() == 0
        params[0].grad, reference[0].grad = (
            (params[0].grad, params[0].grad.to_local()) if has_gradient else (None, None)
        )
        for optimizer in optimizers:
            optimizer.param_groups[0]["block_wise"] = step == 0
            optimizer.step()
    assert_close([params[0].to_local()], reference)


def check_global_norm_when_one_rank_has_no_gradient():
    params = attach_grads(shard_params(make_params([8, 6]), init_device_mesh("cpu", (2,)), [Shard(0)]))
    expected = torch.cat([grad.chunk(2)[0] for grad in gather_tensors(p.grad for p in params)]).norm()
    optimizer, scaler = fo.FusedAdamW(params, max_grad_norm=1.0), fo.GradScaler("cpu", init_scale=8.0)
    if dist.get_rank():
        optimizer.zero_grad()
    optimizer.step()
    assert_close([optimizer.grad_norm, fo.clip_grad_norm_(params, 1.0)], [expected] * 2)
    if not dist.get_rank():
        params[0].grad.to_local()[0] = math.inf
    scaler.scale(torch.ones(()))
    scaler.unscale_(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4


def check_dtensors_count_once_within_a_group():
    for placement in (Shard(0), Replicate()):
        params = attach_grads(shard_params(make_params([8, 6]), init_device_mesh("cpu", (2,)), [placement]))
        optimizer = fo.FusedAdamW(params, max_grad_norm=1.0, sharded_over=dist.group.WORLD)
        optimizer.step()
        expected = compute_global_grad_norm(params)
        clipped = fo.clip_grad_norm_(params, 1.0, sharded_over=dist.group.WORLD)
        assert_close([optimizer.grad_norm, clipped], [expected] * 2)


def make_ddp_params():
    model = nn.parallel.DistributedDataParallel(make_mlp())
    model(torch.full((2, 129), 1.0 + dist.get_rank())).sum().backward()
    return list(model.parameters())


def check_replicas_declared_as_shards_are_rejected():
    params = make_ddp_params()
    before, scaler = (
        copy.deepcopy(gather_tensors([*params, *(p.grad for p in params)])),
        fo.GradScaler("cpu", process_group=dist.new_group()),
    )
    scaler.scale(torch.ones(()))
    for call in (
        lambda: fo.FusedAdamW(params, max_grad_norm=1.0, sharded_over=dist.group.WORLD).step(),
        lambda: fo.FusedAdamW(params, max_grad_norm=1.0, sharded_over="world").step(),
        lambda: fo.clip_grad_norm_(params, 1.0, sharded_over=dist.new_group()),
        lambda: scaler.step(fo.FusedAdamW(params, max_grad_norm=1.0)),
    ):
        with pytest.raises(ValueError, match='sharded_over="replicated"'):
            call()
        assert_identical(gather_tensors([*params, *(p.grad for p in params)]), before)


def check_replicas_are_detected_after_inconclusive_steps():
    optimizer = fo.FusedAdamW(make_params([8]), max_grad_norm=1.0, sharded_over=dist.group.WORLD)
    for size in (0, math.inf):
        train(optimizer, 1, size=size)
    with pytest.raises(ValueError, match="same weights and gradients"):
        train(optimizer, 1)


def check_replicas_that_only_reduce_overflow_report_the_exact_norm():
    params = make_ddp_params()
    expected = compute_global_grad_norm(params)
    skipping, scaled = fo.FusedSGD(params, skip_nonfinite=True, sharded_over=dist.group.WORLD), fo.FusedSGD(params)
    skipping.step()
    scaler = fo.GradScaler("cpu", init_scale=1.0, process_group=dist.group.WORLD)
    scaler.scale(torch.ones(()))
    scaler.step(scaled)
    assert_close([skipping.grad_norm, scaled.grad_norm], [expected] * 2)


def check_identical_shards_pass_and_replica_check_runs_once():
    p = torch.zeros(8)
    p.grad = torch.ones(8)
    optimizer = fo.FusedSGD([p], max_grad_norm=1.0, sharded_over=dist.group.WORLD)
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("c10d::allreduce_") == 1
    assert optimizer.grad_norm == 4


def check_zero_redundancy_forwards_keywords():
    options = {"lr": 0.01, "eps": 1e-5, "max_grad_norm": 0.1, "weight_decay": 0.1, "adam_w_mode": False}
    model, reference = nn.parallel.DistributedDataParallel(make_mlp()), make_mlp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), fo.FusedAdam, sharded_over="world", **options)
    train_mlp(model, optimizer, slice(dist.get_rank(), None, 2))
    train_mlp(reference, fo.FusedAdam(reference.parameters(), sharded_over="replicated", **options))
    assert_close(model.parameters(), reference.parameters(), atol=1e-5)
    optimizer.consolidate_state_dict()
    if not dist.get_rank():
        assert save_and_load(optimizer.state_dict())["param_groups"][0]["sharded_over"] == "world"


def check_zero_redundancy_of_replicated_gradients_uses_the_whole_norm():
    params = make_ddp_params()
    optimizer = ZeroRedundancyOptimizer(params, fo.FusedAdamW, max_grad_norm=0.1, sharded_over="replicated")
    for _ in range(2):
        optimizer.step()
        assert_close([optimizer.optim.grad_norm], [compute_global_grad_norm(params)])
    optimizer.optim.sharded_over = "replicated"
    with pytest.raises(ValueError, match='"world"'):
        optimizer.step()


def check_scaler_runs_no_collective_under_ddp():
    for optimizer_class in (fo.FusedAdamW, torch.optim.AdamW):
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        optimizer, scaler = optimizer_class(model.parameters()), fo.GradScaler("cpu", init_scale=8.0)
        with model.join():
            for step in range(1 + 2 * dist.get_rank()):
                optimizer.zero_grad()
                has_overflow = step == dist.get_rank() == 0
                scaler.scale(model(torch.full((4,), math.inf if has_overflow else 1.0)).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 4


class SubtractMaximum(fo.FusedOptimizer):
    @staticmethod
    def rule(grad, param, state, *, lr=1.0, per_column=False):
        return grad - (grad.amax(-2, keepdim=True) if per_column else grad.amax())


def check_maximum_keeps_nan_and_the_order_of_negative_values():
    mesh = init_device_mesh("cpu", (2,))
    for per_column in (False, True):
        for row, value in ((0, math.nan), (3, -math.nan), (0, -0.5), (3, 2.0)):
            plain = torch.zeros(4, 2)
            plain.grad = -torch.arange(1.0, 9).view(4, 2)
            plain.grad[row, 0] = value
            sharded, grad = shard_params([plain.clone(), plain.grad], mesh, [Shard(0)])
            sharded.grad = grad.detach()
            SubtractMaximum([sharded], per_column=per_column).step()
            expected = plain.grad.amax(0 if per_column else (0, 1)) - plain.grad
            torch.testing.assert_close(sharded.full_tensor(), expected, equal_nan=True)


def make_fsdp1_model(**options):
    return FullyShardedDataParallel(make_mlp(), device_id=torch.device("cpu"), **options)


def check_fsdp1_per_tensor_norms():
    for factory in PER_TENSOR_NORM_OPTIMIZERS:
        for strategy, options in (
            (ShardingStrategy.FULL_SHARD, {"sharded_over": dist.group.WORLD}),
            (ShardingStrategy.FULL_SHARD, {"sharded_over": dist.group.WORLD, "max_grad_norm": 0.1}),
            (ShardingStrategy.NO_SHARD, {}),
        ):
            model, reference = make_fsdp1_model(use_orig_params=True, sharding_strategy=strategy), make_mlp()
            train_mlp(model, factory(model.parameters(), **options), slice(dist.get_rank(), None, 2))
            train_mlp(reference, factory(reference.parameters(), **options | {"sharded_over": "replicated"}))
            with FullyShardedDataParallel.summon_full_params(model):
                assert_close(model.parameters(), reference.parameters(), atol=1e-5)


def check_fsdp1_is_rejected_if_norms_would_be_wrong():
    for factory in (*PER_TENSOR_NORM_OPTIMIZERS, apex.FusedLAMB):
        for use_orig_params, message in ((False, "use_orig_params=True"), (True, "sharded_over")):
            model = make_fsdp1_model(use_orig_params=use_orig_params)
            before = copy.deepcopy(gather_tensors(model.parameters()))
            with pytest.raises(ValueError, match=message):
                train_mlp(model, factory(model.parameters()))
            assert_identical(gather_tensors(model.parameters()), before)
            with pytest.raises(ValueError, match="sharded_over"):
                fo.clip_grad_norm_(model.parameters(), 1.0)
            with pytest.raises(ValueError, match="sharded_over"):
                fo.FusedAdamW(model.parameters(), max_grad_norm=1.0, sharded_over="replicated").step()


def check_norm_over_pipeline_stages_of_dtensors():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))
    stages = [make_params([8, 6], seed=0), make_params([4, 10], seed=1)]
    for stage in stages:
        set_grads(stage, 0)
    params = attach_grads(shard_params(stages[mesh.get_local_rank("stage")], mesh["shard"], [Shard(0)]))
    for options in ({"max_grad_norm": 1.0}, {"skip_nonfinite": True}):
        with pytest.raises(ValueError, match="meshes that leave out some ranks"):
            fo.FusedAdamW(params, **options).step()
    for group in (mesh.get_group("stage"), dist.group.WORLD):
        optimizer = fo.FusedAdamW(params, max_grad_norm=1.0, sharded_over=group)
        optimizer.step()
        assert_close([optimizer.grad_norm], [compute_global_grad_norm(*stages)])


def check_overflow_propagates_across_pipeline_stages():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))
    params, scaler = attach_grads(shard_params(make_params([8]), mesh["shard"], [Shard(0)])), fo.GradScaler("cpu", 8.0)
    if not dist.get_rank():
        params[0].grad.to_local()[0] = math.inf
    scaler.scale(torch.ones(()))
    scaler.step(fo.FusedAdamW(params))
    scaler.update()
    assert scaler.get_scale() == 4


def check_replicas_are_detected_with_dtensors():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    for params in (
        shard_params(make_params([8]), mesh["shard"], [Shard(0)]),
        shard_params(make_params([8]), init_device_mesh("cpu", (4,)), [Shard(0)]) + make_params([6]),
    ):
        with pytest.raises(ValueError, match="same weights and gradients"):
            fo.FusedAdamW(attach_grads(params), max_grad_norm=1.0, sharded_over=dist.group.WORLD).step()


def _run_cases(cases):
    for case in cases:
        case()


@pytest.mark.parametrize(
    ("world_size", "cases"),
    [
        (2, [
            check_ranks_with_missing_gradients,
            check_conversion_to_one_scale_when_one_rank_has_no_gradient,
            check_global_norm_when_one_rank_has_no_gradient,
        ]),
        (2, [
            check_scaler_runs_no_collective_under_ddp,  # Its first wrapper precedes the first scaler.
            check_dtensors_count_once_within_a_group,
            check_replicas_declared_as_shards_are_rejected,
            check_replicas_are_detected_after_inconclusive_steps,
            check_replicas_that_only_reduce_overflow_report_the_exact_norm,
            check_identical_shards_pass_and_replica_check_runs_once,
            check_zero_redundancy_forwards_keywords,
            check_zero_redundancy_of_replicated_gradients_uses_the_whole_norm,
            check_maximum_keeps_nan_and_the_order_of_negative_values,
        ]),
        (2, [check_fsdp1_per_tensor_norms, check_fsdp1_is_rejected_if_norms_would_be_wrong]),
        (4, [
            check_norm_over_pipeline_stages_of_dtensors,
            check_overflow_propagates_across_pipeline_stages,
            check_replicas_are_detected_with_dtensors,
        ]),
    ],
    ids=["missing gradients", "replicas", "fsdp1", "submeshes"],
)  # fmt: skip
def test_distributed_norm_is_exact_or_raises(world_size, cases):
    """The cases share their processes, which take seconds to start."""
    run_on_ranks(world_size, _run_cases, cases)


def flatten_param_groups(optimizer):
    """Replaces each group's parameters with one flat buffer, as DeepSpeed does."""
    for group in optimizer.param_groups:
        group["params"] = [nn.utils.parameters_to_vector(group["params"]).detach()]
    return optimizer


@pytest.mark.parametrize("shapes", [[(4, 4)], [4, 4]], ids=str)
@pytest.mark.parametrize("factory", [*PER_TENSOR_NORM_OPTIMIZERS, partial(fo.FusedAdamW, max_grad_norm=1.0)])
def test_norms_of_a_flat_buffer_are_rejected(factory, shapes):
    optimizer = flatten_param_groups(factory(make_params(shapes)))
    before = copy.deepcopy(get_params(optimizer))
    with pytest.raises(ValueError, match="flat"):
        train(optimizer, 1)
    assert_identical(get_params(optimizer), before)


@pytest.mark.parametrize("factory", [bnb.LAMB8bit, partial(fo.FusedAdamW, state_format="fp16", block_wise=False)])
def test_flat_buffer_trains_if_the_update_uses_no_norm(factory):
    flat = factory([make_params([(80, 80)])[0].detach().flatten()])
    assert_identical(
        *(
            get_params(train(optimizer, 2))
            for optimizer in (flatten_param_groups(factory(make_params([(80, 80)]))), flat)
        )
    )


@pytest.mark.parametrize("shapes", [[(4, 4), 4], [4, 4]], ids=str)
def test_copies_or_subsets_of_parameters_are_not_detected_as_a_flat_buffer(shapes):
    for replace in (copy.deepcopy, lambda params: params[1:]):
        optimizer = fo.FusedLAMB(make_params(shapes))
        optimizer.param_groups[0]["params"] = replace(get_params(optimizer))
        expected = fo.FusedLAMB(replace(make_params(shapes)))
        assert_identical(get_params(train(optimizer, 1)), get_params(train(expected, 1)))
