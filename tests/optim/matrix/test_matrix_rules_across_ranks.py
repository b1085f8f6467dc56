"""Users' rules that call matrix functions, on uneven shards."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_optim as fo
from fused_optim.matrix.evaluation import StackEvaluator
from fused_optim.step.matrix import chunks
from tests.optim.distributed.test_distributed import gather_tensors, train_sharded
from tests.support.assertions import assert_close, assert_identical
from tests.support.matrix_rules import MATRIX_RULES, LowRank, OneSided
from tests.support.process_launcher import run_on_ranks
from tests.support.training import get_params, make_params

SHAPES = [*[(13, 20)] * 6, *[(20, 13)] * 6, (3, 9), (7, 3, 2, 2), (11,)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(make_params(SHAPES))


def create_run(optimizer_class, is_sharded, **options):
    model = Model()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, optimizer_class(model.parameters(), **options)


def get_checkpoint(model, optimizer, **options):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=StateDictOptions(**options)), strict=True)
    )


def compare_with_one_process(optimizer_class, key="root"):
    """Returns the number of elements of the state `key` on this rank, and in one process."""
    _, sharded = create_run(optimizer_class, True, max_grad_norm=5.0)
    _, plain = create_run(optimizer_class, False, max_grad_norm=5.0, sharded_over="replicated")
    for optimizer in (sharded, plain):
        train_sharded(optimizer, range(4))
    assert_close(gather_tensors(get_params(sharded)), get_params(plain))
    before = gather_tensors(get_params(sharded)), [dict(state) for state in sharded.state.values()]
    before = torch.utils._pytree.tree_map(torch.clone, before)
    get_params(sharded)[0].grad.to_local().fill_(torch.inf if dist.get_rank() == 1 else 0)
    sharded.step()
    assert_identical((gather_tensors(get_params(sharded)), list(sharded.state.values())), before)
    return [sum(state[key].numel() for state in each.state.values() if key in state) for each in (sharded, plain)]


def record_overlap():
    """Returns, for each call of a function, whether a collective is in flight."""
    _, optimizer = create_run(OneSided, True)
    in_flight, overlaps, all_to_all, run_round = set(), [], dist.all_to_all_single, StackEvaluator.run_round

    def start_collective(*arguments, **keywords):
        in_flight.add(work := all_to_all(*arguments, **keywords))
        return mock.Mock(wait=lambda: (work.wait(), in_flight.remove(work)))

    def record_call(*arguments):
        overlaps.append(bool(in_flight))
        run_round(*arguments)

    with (
        mock.patch.object(dist, "all_to_all_single", start_collective),
        mock.patch.object(StackEvaluator, "run_round", record_call),
    ):
        train_sharded(optimizer, [0])
    return overlaps


def save_and_resume(directory):
    """Returns the weights two steps after the checkpoint."""
    options = {"rank": 3, "state_format": "int4", "min_quantized_size": 30}
    model, optimizer = create_run(LowRank, True, **options)
    dcp.save(get_checkpoint(model, train_sharded(optimizer, range(3))), checkpoint_id=directory)
    full = get_checkpoint(model, optimizer, full_state_dict=True)
    full = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, full)
    expected = gather_tensors(get_params(train_sharded(optimizer, [3, 4])))
    assert_identical(resume(directory), expected)
    model, optimizer = create_run(LowRank, True, **options)
    options = StateDictOptions(full_state_dict=True)
    set_state_dict(
        model, optimizer, model_state_dict=full["model"], optim_state_dict=full["optimizer"], options=options
    )
    assert_identical(gather_tensors(get_params(train_sharded(optimizer, [3, 4]))), expected)
    return expected


def resume(directory):
    model, optimizer = create_run(LowRank, dist.is_initialized(), rank=3, state_format="int4", min_quantized_size=30)
    dcp.load(get_checkpoint(model, optimizer), checkpoint_id=directory)
    return gather_tensors(get_params(train_sharded(optimizer, [3, 4])))


def compare_soap_with_one_process():
    """Returns the multiplications in this rank's products, with and without sharding."""
    _, sharded = create_run(fo.FusedSOAP, True, precondition_frequency=2)
    _, plain = create_run(fo.FusedSOAP, False, precondition_frequency=2)
    counts = []
    for optimizer in (sharded, plain):
        with mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm_mock:
            train_sharded(optimizer, range(6))
        counts.append(sum(call.args[0].numel() * call.args[1].shape[2] for call in bmm_mock.call_args_list))
    assert_close(gather_tensors(get_params(sharded)), get_params(plain))
    return counts


def run_all_cases(directory):
    sizes = [compare_with_one_process(OneSided), compare_soap_with_one_process()]
    for optimizer_class in (fo.FusedGaLore, fo.FusedAPOLLO):  # The rank that has a projector computes its products.
        sizes.append(compare_with_one_process(partial(optimizer_class, lr=0.1, rank=3, update_proj_gap=2), "projector"))
    chunks.MAX_CHUNK_BYTES["cpu"] = 2000
    for optimizer_class in MATRIX_RULES:
        compare_with_one_process(optimizer_class)
    assert all(overlaps := record_overlap()) and len(overlaps) > 2
    return sizes, (resume if dist.get_world_size() == 3 else save_and_resume)(directory)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_ranks_match_one_process_divide_the_state_and_reshard_it(tmp_path):
    weights = []
    for world_size in (2, 3):
        sizes, (final_weights, *_) = zip(*run_on_ranks(world_size, run_all_cases, tmp_path), strict=True)
        for by_rank in zip(*sizes, strict=True):
            owned, (total, *_) = zip(*by_rank, strict=True)
            assert sum(owned) == total and max(owned) < 1.15 * total / world_size
        weights.append(final_weights)
    for other in (weights[1], resume(tmp_path)):
        assert_close(other, weights[0])
