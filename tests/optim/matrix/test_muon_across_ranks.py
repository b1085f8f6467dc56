"""FusedMuon on several ranks, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fused_optim as fo
from fused_optim.distributed.rank_grid import RankGrid
from fused_optim.matrix import function, orthogonalization
from fused_optim.step.matrix import plan
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.process_launcher import run_on_ranks
from tests.support.training import clone_params, make_params, save_and_load, set_grads

# Uneven and empty shards, a convolution, a stack, row splits, and a vector for AdamW.
SHAPES = [*[(13, 20)] * 6, *[(20, 13)] * 6, (1, 9), (2, 7), (7, 3, 2, 2), (4, 6, 8), (12, 8), (11,)]
# Plain, transposed and split matrices are three variants. With normuon, a group without it is a fourth.
VARIANT_COUNTS = {"columns": 4, "normuon": 4}


def _make_muon(params, **options):
    groups = [
        {"params": params[:10]},
        {"params": params[10:14], "as_matrices": "flatten_transposed"},
        {"params": params[14:15], "normuon": False},
        {"params": params[15:16], "as_matrices": "stack"},
        {"params": params[16:17], "row_splits": (8, 4), "normuon": False},
        {"params": params[17:], "use_muon": False},
    ]
    return fo.FusedMuon(groups, lr=0.1, max_grad_norm=1.0, ns_dtype="fp32", **options)


def _get_full_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _compare_with_one_process(distribute, missing_grad_index=None, **options):
    """Returns this rank's local weights, and its counts of orthogonalized elements and of all-to-alls in one step."""
    plain = make_params(SHAPES)
    initial_params, params = clone_params(plain), [nn.Parameter(distribute(p.detach().clone())) for p in plain]
    fused, unsharded = _make_muon(params, **options), _make_muon(plain, **options | {"sharded_over": None})
    unsharded.max_grad_norm = None
    for step in range(3):
        set_grads(plain, step)
        if missing_grad_index is not None:
            plain[missing_grad_index].grad = None
        for p, source in zip(params, plain, strict=True):
            p.grad = None if source.grad is None else distribute(source.grad.clone())
        torch.nn.utils.clip_grad_norm_(plain, 1.0)
        unsharded.step()
        with (
            mock.patch.object(
                orthogonalization, "orthogonalize_", wraps=orthogonalization.orthogonalize_
            ) as orthogonalize_mock,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all_mock,
        ):
            fused.step()
    for index, (p, expected, before) in enumerate(zip(params, plain, initial_params, strict=True)):
        if index != missing_grad_index:  # Another summation order can cross a bf16 rounding boundary.
            assert compute_relative_error([_get_full_tensor(p.detach()) - before], [expected - before]) < 2e-3, index

    resumed = _make_muon([nn.Parameter(p.detach().clone()) for p in params], **options)
    resumed.load_state_dict(fused.state_dict())
    for resumed_param, param in zip(resumed.roster.get_params(), params, strict=True):
        resumed_param.grad = param.grad
    fused.step(), resumed.step()
    assert_identical(
        [_get_full_tensor(p.detach()) for p in resumed.roster.get_params()],
        [_get_full_tensor(p.detach()) for p in params],
    )
    local = [p.detach().to_local() if hasattr(p, "to_local") else p.detach() for p in params]
    return local, sum(call.args[0].numel() for call in orthogonalize_mock.call_args_list), all_to_all_mock.call_count


def _make_distributor(mesh, *placements):
    def distribute(tensor):
        valid_placements = [
            Replicate() if getattr(placement, "dim", 0) >= tensor.dim() else placement for placement in placements
        ]
        return distribute_tensor(tensor, mesh, valid_placements, src_data_rank=None)

    return distribute


def _run_all_cases():
    function.MAX_PADDED_NUMEL["cpu"] = 0  # The test counts elements.
    mesh_1d = init_device_mesh("cpu", (dist.get_world_size(),))
    results = {
        "fsdp": _compare_with_one_process(_make_distributor(mesh_1d, Shard(0))),
        "ddp": _compare_with_one_process(lambda tensor: tensor, sharded_over="replicated"),
        "columns": _compare_with_one_process(_make_distributor(mesh_1d, Shard(1)), normuon=True),
        "normuon": _compare_with_one_process(_make_distributor(mesh_1d, Shard(0)), normuon=True),
    }
    _compare_with_one_process(_make_distributor(mesh_1d, Shard(0)), missing_grad_index=3)
    if dist.get_world_size() == 4:
        mesh_2d = init_device_mesh("cpu", (2, 2))
        results["hsdp"] = _compare_with_one_process(_make_distributor(mesh_2d, Replicate(), Shard(0)))
        results["both"] = _compare_with_one_process(_make_distributor(mesh_2d, Shard(0), Shard(1)))
        _check_strided_sharding(mesh_2d)
        _check_submeshes()
    _check_fsdp2_training(mesh_1d)
    _check_fsdp1_is_rejected()
    return results


def _check_submeshes():
    stage_mesh = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("pp", "dp", "tp"))["dp", "tp"]
    mesh_2d = init_device_mesh("cpu", (2, 2))
    group_count = dist.get_pg_count()
    if dist.get_rank() >= 2:  # The other pipeline stage has no matrices.
        _compare_with_one_process(_make_distributor(stage_mesh, Shard(0), Replicate()), sharded_over="replicated")
    # A submesh with two hops needs 8 ranks, so the whole mesh is routed like one.
    with mock.patch.object(plan, "create_rank_grid", lambda _: RankGrid(mesh_2d.get_all_groups(), [0, 1, 2, 3])):
        for placement in (Shard(1), Replicate()):
            assert _compare_with_one_process(_make_distributor(mesh_2d, placement, Shard(0)))[2] >= 3
    assert dist.get_pg_count() == group_count


def _check_fsdp1_is_rejected():
    for use_orig_params in (False, True):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        with pytest.raises(ValueError, match="FSDP1"):
            fo.muon_groups(model)


def _check_strided_sharding(mesh):
    """Shards the rows twice, as FSDP2 does with tensor parallelism."""
    (plain,) = make_params([(16, 6)])
    set_grads([plain], 0)
    distribute = _make_distributor(mesh, _StridedShard(0, split_factor=2), Shard(0))
    sharded = nn.Parameter(distribute(plain.detach().clone()))
    sharded.grad = distribute(plain.grad.clone())
    for p in (plain, sharded):
        fo.FusedMuon([p], lr=1.0, row_splits=(12, 4)).step()
    assert_identical(sharded.detach().full_tensor(), plain.detach())


def _check_fsdp2_training(mesh):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Embedding(9, 70), nn.Linear(70, 70), nn.Linear(70, 9)), mesh=mesh)
    optimizer = fo.FusedMuon(fo.muon_groups(model, lr=0.02), lr=0.02, state_format="int8", skip_nonfinite=True)
    losses, tokens = [], torch.arange(9)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(tokens), tokens.roll(1)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    before = save_and_load([p.detach().to_local().clone() for p in model.parameters()])
    if dist.get_rank() == 0:
        model[1].weight.grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    assert_identical([p.detach().to_local() for p in model.parameters()], before)


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_ranks_balance_the_work_and_match_one_process(world_size):
    by_rank = run_on_ranks(world_size, _run_all_cases)
    total_elements = sum(torch.Size(shape).numel() for shape in SHAPES[:-1])
    for case in by_rank[0]:
        weights, element_counts, all_to_all_counts = zip(*(results[case] for results in by_rank), strict=True)
        assert sum(element_counts) == total_elements, case  # Each matrix is orthogonalized once, on one rank.
        assert max(element_counts) < 1.3 * total_elements / world_size, case
        # Each traced variant of the rule has its own chunk, which is gathered and scattered, or under DDP only sent.
        assert set(all_to_all_counts) == {VARIANT_COUNTS.get(case, 3) * (1 if case == "ddp" else 2)}, case
        if case in ("ddp", "hsdp"):
            assert_identical(weights[0], weights[2 if case == "hsdp" else -1])
