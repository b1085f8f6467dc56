"""Every state kind and option on several ranks, against one process. All cases share the processes."""

import copy
import os
import tempfile
import traceback
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.custom_rules import Factored, GlobalRate, ManyMoments
from tests.support.process_launcher import run_on_ranks
from tests.support.shape_rules import SelectiveAdam, Standardized
from tests.support.state_kind_rules import AllStateKinds, GlobalCounter
from tests.support.training import make_params, save_and_load

# These include uneven shards, empty shards, a square matrix, and rows that align with quantization blocks.
SHAPES = [(7, 5), (1, 6), (4, 4), (5, 1), (2, 4, 5), (5, 64), (7,), (1,)]
RULES = [AllStateKinds, Factored, GlobalRate, ManyMoments]
INT8 = {"state_format": "int8", "min_quantized_size": 0}


def make_sharder(dim, mesh_shape=None):
    """Returns a function that shards `dim` over the last mesh dimension, and replicates over any other."""
    mesh = _get_mesh(mesh_shape or (dist.get_world_size(),))

    def distribute(tensor):
        placements = [Replicate()] * (mesh.ndim - 1) + [Shard(dim % tensor.dim())]
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    return distribute


@cache
def _get_mesh(shape):
    return init_device_mesh("cpu", shape)


def make_model(distribute=None, dtype=torch.float32):
    params = [p.detach() for p in make_params(SHAPES, dtype=dtype)]
    return nn.ParameterList(nn.Parameter(distribute(p) if distribute else p) for p in params)


def distribute_like(tensor, param):
    if not isinstance(param, DTensor):
        return tensor
    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)


def train_model(model, optimizer, steps):
    for step in steps:
        for param, grad in zip(model.parameters(), make_params(SHAPES, seed=step + 1), strict=True):
            param.grad = distribute_like(grad.detach().to(param.dtype), param)
        optimizer.step()
    model.zero_grad()
    return optimizer


def gather_tree(tree):
    """Copies `tree` with full tensors. One collective for all DTensors is much faster than `full_tensor` for each."""
    sharded = [tensor.detach() for tensor in tree_leaves(tree) if isinstance(tensor, DTensor)]
    local_parts = [
        (get_local_indices(tensor.shape, tensor.device_mesh, tensor.placements), tensor.to_local().clone())
        for tensor in sharded
    ]
    dist.all_gather_object(by_rank := [None] * dist.get_world_size(), local_parts)
    full_tensors = []
    for tensor, parts in zip(sharded, zip(*by_rank, strict=True), strict=True):
        flat = torch.zeros(tensor.numel(), dtype=tensor.dtype)
        for indices, values in parts:
            flat[indices] = values
        assert all(torch.equal(flat[indices], values) for indices, values in parts), "replicas differ"
        full_tensors.append(flat.view(tensor.shape))
    return copy.deepcopy(tree_map_only(DTensor, lambda _: full_tensors.pop(0), tree))


@cache
def get_local_indices(shape, mesh, placements):
    return distribute_tensor(torch.arange(shape.numel()).view(shape), mesh, placements, src_data_rank=None).to_local()


def gather_weights_and_state(optimizer):
    """Returns all weights and decoded state as full tensors."""
    saved, params = optimizer.state_dict(), optimizer.roster.get_params()
    state_kinds = optimizer.state_kinds
    saved_states = [
        {key: state[key] for key in sorted(state.keys() & {"step", *state_kinds})} for state in saved["state"].values()
    ]
    global_state = [saved["param_groups"][0][key] for key in state_kinds if key in saved["param_groups"][0]]
    state = [entry | optimizer.moments(param) for entry, param in zip(saved_states, params, strict=True)]
    return gather_tree(
        [*optimizer.fp32_weights(), *(entry[key] for entry in state for key in sorted(entry)), *global_state]
    )


def assert_matches_one_process(optimizer_class, model, **options):
    plain = make_model()
    expected = train_model(
        plain, optimizer_class(plain.parameters(), **options | {"sharded_over": "replicated"}), range(3)
    )
    actual = train_model(model, optimizer_class(model.parameters(), **options), range(3))
    assert_close(gather_weights_and_state(actual), gather_weights_and_state(expected), rtol=1e-4, atol=1e-5)


def check_steps_on_dtensors(_):
    for dim in (0, -1, -2):
        for optimizer_class in RULES:
            assert_matches_one_process(optimizer_class, make_model(make_sharder(dim)))
        assert_matches_one_process(AllStateKinds, make_model(make_sharder(dim)), max_grad_norm=1.0)


def check_rules_on_shapes_and_step_inputs(_):
    shapes, visibility = [(5,), (5, 4), (5, 2, 4), (5, 4, 3, 2), (5, 1, 2, 2, 3)], torch.tensor([1, 0, 0, 1, 1]).bool()

    def run_steps(optimizer_class, distribute, **inputs):
        params = [distribute(param.detach()) for param in make_params(shapes)]
        optimizer = optimizer_class(params)
        for step in range(3):
            for param, grad in zip(params, make_params(shapes, seed=step + 1), strict=True):
                param.grad = distribute(grad.detach())
            optimizer.step(**inputs)
        return gather_tree(params)

    for dim in (0, 1, -1):
        for optimizer_class, inputs in ((Standardized, {}), (SelectiveAdam, {"visibility": visibility})):
            actual, expected = (run_steps(optimizer_class, each, **inputs) for each in (make_sharder(dim), torch.clone))
            assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def check_steps_on_meshes_with_replicas(_):
    world_size = dist.get_world_size()
    for shape in ((world_size, 1), (1, world_size)):
        assert_matches_one_process(AllStateKinds, make_model(make_sharder(0, shape)), max_grad_norm=1.0)


class ParameterModule(nn.Module):
    def __init__(self):
        super().__init__()
        for index, param in enumerate(make_model()):
            self.register_parameter(f"p{index}", param)

    def forward(self, x):
        return x * sum(param.square().sum() for param in self.parameters())


def check_steps_under_fsdp2(_):
    for optimizer_class in (AllStateKinds, partial(fo.FusedCAME, lr=1e-3), fo.FusedSparseAdam):
        model = fully_shard(ParameterModule(), mesh=_get_mesh((dist.get_world_size(),)))
        assert_matches_one_process(optimizer_class, model)


def check_replicas_must_be_declared(_):
    model = make_model()
    with pytest.raises(ValueError, match="sharded_over"):
        train_model(model, GlobalRate(model.parameters()), [0])


def check_rank_without_gradients(_):
    for optimizer_class, name in ((AllStateKinds, "rate"), (GlobalCounter, "count")):
        plain, model = make_model(), make_model()
        expected = train_model(plain, optimizer_class(plain.parameters(), sharded_over="replicated"), range(3))
        optimizer = optimizer_class(model.parameters(), sharded_over="world")
        for step in range(3):
            train_model(model, optimizer, [step]) if dist.get_rank() == 1 else optimizer.step()
        assert_close([optimizer.param_groups[0][name]], [expected.param_groups[0][name]])


def check_rank_without_shard_gradients(_):
    """Missing gradients are equivalent to zeros."""
    first, second = (make_model(make_sharder(0)) for _ in range(2))
    for model, is_missing in ((first, True), (second, False)):
        optimizer = Factored(model[:1])
        model[0].grad = distribute_like(make_params(SHAPES, seed=1)[0].detach(), model[0])
        if dist.get_rank() == 0:
            model[0].grad = None if is_missing else torch.zeros_like(model[0])
        optimizer.step()
        model.columns = optimizer.state[model[0]].get("columns")
    if dist.get_rank():
        assert_identical(first.columns, second.columns)


def assert_resumes(save, load, source, target, exact=True, optimizer_class=AllStateKinds, **options):
    def make_model_and_optimizer(distribute):
        model = make_model(distribute, torch.bfloat16)
        return model, optimizer_class(model.parameters(), sharded_over="replicated", **options)

    (model, optimizer), (model_copy, resumed) = make_model_and_optimizer(source), make_model_and_optimizer(target)
    saved = save(model, train_model(model, optimizer, range(2)))
    with torch.no_grad():
        for param, value in zip(model_copy, gather_tree([p.detach() for p in model]), strict=True):
            param.copy_(distribute_like(value, param))
    load(model_copy, resumed, saved)
    assert_identical(gather_weights_and_state(resumed), gather_weights_and_state(optimizer))
    compare = assert_identical if exact else partial(assert_close, rtol=1e-4, atol=1e-5)
    compare(
        gather_weights_and_state(train_model(model_copy, resumed, [2, 3])),
        gather_weights_and_state(train_model(model, optimizer, [2, 3])),
    )


def load_state_dict(_, optimizer, saved):
    optimizer.load_state_dict(saved)


def check_state_dict_resume(_):
    for dim in (0, -1, -2):
        distribute = make_sharder(dim)
        assert_resumes(
            lambda _, optimizer: save_and_load(optimizer.state_dict()), load_state_dict, distribute, distribute, **INT8
        )
        assert_resumes(
            lambda _, optimizer: gather_tree(optimizer.state_dict()), load_state_dict, distribute, distribute, **INT8
        )
        assert_resumes(
            lambda _, optimizer: gather_tree(optimizer.state_dict()), load_state_dict, None, distribute, exact=False
        )
        assert_resumes(
            lambda _, optimizer: copy.deepcopy(optimizer.state_dict()), load_state_dict, distribute, None, exact=False
        )


def check_deepcopy(_):
    model = make_model(make_sharder(-1), torch.bfloat16)
    optimizer = train_model(model, AllStateKinds(model.parameters(), **INT8), range(2))
    model_copy, clone = copy.deepcopy((model, optimizer))
    assert_identical(
        gather_weights_and_state(train_model(model_copy, clone, [2])),
        gather_weights_and_state(train_model(model, optimizer, [2])),
    )


def check_dcp_resume(directory):
    paths = (os.path.join(directory, str(number)) for number in range(100))
    shard_rows, shard_columns = make_sharder(0), make_sharder(-1)
    for flatten in (False, True):
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)

        def save_dcp(model, optimizer, options=options):
            dcp.save(
                {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)},
                checkpoint_id=(path := next(paths)),
            )
            return path

        def load_dcp(model, optimizer, path, options=options):
            template = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
            dcp.load(template, checkpoint_id=path)
            set_optimizer_state_dict(model, optimizer, template["optimizer"], options=options)

        for reader in (load_dcp, fo.load_distributed_checkpoint):
            assert_resumes(save_dcp, reader, shard_rows, shard_rows, ema_decay=0.5, **INT8)
            assert_resumes(save_dcp, reader, shard_rows, shard_columns, exact=False, ema_decay=0.5)
        assert_resumes(save_dcp, load_dcp, shard_columns, None, exact=False, optimizer_class=Factored)
        assert_resumes(save_dcp, load_dcp, None, shard_rows, exact=False, optimizer_class=Factored)


def check_zero_redundancy(_):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    plain, model, model_copy = make_model(), make_model(), make_model()
    expected = train_model(plain, AllStateKinds(plain.parameters(), sharded_over="replicated"), range(4))
    optimizer, resumed = (
        ZeroRedundancyOptimizer(module.parameters(), AllStateKinds, sharded_over="world")
        for module in (model, model_copy)
    )
    train_model(model, optimizer, range(2)).consolidate_state_dict()
    objects = [optimizer.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(objects)
    model_copy.load_state_dict(model.state_dict())
    resumed.load_state_dict(save_and_load(objects[0]))
    train_model(model, optimizer, [2, 3])
    train_model(model_copy, resumed, [2, 3])
    assert_identical(list(model_copy), list(model))
    assert_close([*model, resumed.param_groups[0]["rate"]], [*plain, expected.param_groups[0]["rate"]], rtol=1e-4)


def check_fsdp1(_):
    def compute_final_loss(optimizer_class, use_orig_params=None):
        model = ParameterModule()
        if use_orig_params is not None:
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        optimizer = optimizer_class(
            model.parameters(), sharded_over="replicated" if use_orig_params is None else "world"
        )
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(torch.ones(()))).backward()
            optimizer.step()
        return [loss]

    for optimizer_class in (GlobalRate, ManyMoments, partial(fo.FusedAdamW, lr=0.3, cautious=True)):
        assert_close(compute_final_loss(optimizer_class, True), compute_final_loss(optimizer_class))
    with pytest.raises(ValueError, match="FSDP1 has flattened them"):
        compute_final_loss(Factored, True)
    for optimizer_class in (Factored, GlobalRate):
        with pytest.raises(ValueError, match="flat parameters"):
            compute_final_loss(optimizer_class, False)


def check_options_on_dtensors(_):
    options = {"cautious": True, "cautious_weight_decay": True, "weight_decay": 0.1, "ema_decay": 0.5}
    for optimizer_class, distribute, max_grad_norm in (
        (fo.FusedAdamW, make_sharder(0), None),
        (AllStateKinds, make_sharder(-1), 1.0),
    ):
        factory = partial(
            optimizer_class, max_grad_norm=max_grad_norm, track_norms=True, sharded_over="replicated", **options
        )
        sharded, plain = (
            train_model(module, factory(module.parameters()), range(3))
            for module in (make_model(distribute), make_model())
        )
        assert_close(gather_weights_and_state(sharded), gather_weights_and_state(plain), rtol=1e-4, atol=1e-5)
        assert_close(gather_tree(sharded.ema_weights()), plain.ema_weights(), rtol=1e-4, atol=1e-5)
        assert_close(sharded.param_norms()[1:], plain.param_norms()[1:], rtol=1e-4)


def check_forward_uses_swapped_weights(_):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def collect_losses(model, optimizer, inner=None):
        inner, losses = inner or optimizer, []
        for _ in range(3):
            inner.train()
            optimizer.zero_grad()
            (loss := model(torch.ones(()))).backward()
            optimizer.step()
            with torch.no_grad():
                losses += [loss, model(torch.ones(()))]
                with inner.use_ema():
                    losses.append(model(torch.ones(())))
                inner.load_fp32_weights([weight * 0.9 for weight in inner.fp32_weights()])
                losses.append(model(torch.ones(())))
                inner.eval()
                losses.append(model(torch.ones(())))
        with pytest.raises(RuntimeError, match="eval mode"):
            optimizer.step()
        return losses

    options, optimizer_class = {"lr": 0.1, "ema_decay": 0.5}, fo.FusedAdamWScheduleFree
    expected = collect_losses(model := ParameterModule(), optimizer_class(model.parameters(), **options))
    for wrap in (
        partial(fully_shard, mesh=_get_mesh((dist.get_world_size(),))),
        partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
        partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
    ):
        model = wrap(ParameterModule())
        assert_close(collect_losses(model, optimizer_class(model.parameters(), **options)), expected)
    optimizer = ZeroRedundancyOptimizer((model := ParameterModule()).parameters(), optimizer_class, **options)
    assert_close(collect_losses(model, optimizer, optimizer.optim), expected)


CASES = [
    check_options_on_dtensors,
    check_forward_uses_swapped_weights,
    check_steps_on_dtensors,
    check_rules_on_shapes_and_step_inputs,
    check_steps_on_meshes_with_replicas,
    check_steps_under_fsdp2,
    check_replicas_must_be_declared,
    check_rank_without_gradients,
    check_rank_without_shard_gradients,
    check_state_dict_resume,
    check_deepcopy,
    check_dcp_resume,
    check_zero_redundancy,
    check_fsdp1,
]


def run_all_cases(directory):
    """An error on only one rank would hang the others, so each rank also prints it immediately."""
    errors = {}
    for case in CASES:
        try:
            case(directory)
        except BaseException:
            errors[case.__name__] = traceback.format_exc()
            traceback.print_exc()
    return errors


@cache
def collect_errors(world_size):
    with tempfile.TemporaryDirectory() as directory:
        return run_on_ranks(world_size, run_all_cases, directory)


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_case_passes_on_every_rank(world_size, case):
    for errors in collect_errors(world_size):
        assert case not in errors, errors[case]


def check_2d_mesh():
    """HSDP, sharding on both dimensions, and FSDP2 over tensor parallelism, which shards one dimension twice."""
    from torch.distributed.tensor.placement_types import _StridedShard

    def make_distributor(placements):
        def distribute(tensor):
            tensor_placements = placements if tensor.dim() >= 2 else [Replicate(), Shard(0)]
            return distribute_tensor(tensor, _get_mesh((2, 2)), tensor_placements, src_data_rank=None)

        return distribute

    for placements in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [_StridedShard(0, split_factor=2), Shard(0)]):
        distribute = make_distributor(placements)
        assert_matches_one_process(AllStateKinds, make_model(distribute), max_grad_norm=1.0)
        assert_resumes(
            lambda _, optimizer: gather_tree(optimizer.state_dict()), load_state_dict, distribute, distribute
        )


@pytest.mark.exhaustive
def test_2d_mesh_matches_one_process_and_resumes():
    run_on_ranks(4, check_2d_mesh)
