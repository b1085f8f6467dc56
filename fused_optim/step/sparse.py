"""Adapts sparse gradients to the kernels, which read only dense memory.

Where it can, the step runs on copies of the rows that have a gradient or a momentum, and writes them back. Otherwise it
runs on the whole parameter with a dense copy of the gradient.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_optim.groups import Group
from fused_optim.options.registry import OPTIONS
from fused_optim.state.spec import State
from fused_optim.step.group_config import GroupConfig
from fused_optim.step.partition import ParamPartition
from fused_optim.step.protocol import Optimizer
from mta.runtime.copy_on_write import materialize
from mta.runtime.launch import ParamRanges, ParamSlice, TensorBatch, build_batches_from_pairs
from mta.runtime.tensors import check_supported, check_writable, is_dtensor, unwrap_tensor
from mta.tracing import Granularity, select_variant

WriteBack = Callable[[], object]

UPDATES_EXPLICIT_ZEROS = "updates_explicit_zeros"
"""A key for `rule_settings`. If it is true, `skip_zeros` does not skip a zero that a sparse gradient lists."""

_LABEL = "a parameter with a sparse gradient"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# With other values, the rows without a gradient change too, or take part in a sum.
_REQUIRED_SETTINGS = {spec.name: spec.default for spec in OPTIONS if spec.scope == "group" and not spec.supports_sparse}


def has_sparse_gradient(param: Tensor) -> bool:
    """Whether its gradient is of the kind that `nn.Embedding(sparse=True)` gives."""
    return type(grad := param.grad) is Tensor and grad.is_sparse and not is_dtensor(param)


def build_sparse_batches(
    optimizer: Optimizer, partition: ParamPartition, ranges: ParamRanges, groups: list[Group],
    state: dict[Tensor, State], counters: dict[Tensor, State], local_pair: Any, slices: list[ParamSlice] | None,
) -> tuple[list[TensorBatch], list[tuple[int, int]]]:  # fmt: skip
    """From `ranges` on, it takes and returns what the launch cache does for dense gradients. It writes nothing yet."""
    visited = _list_params(partition, groups, slices)
    configs = {param: config for params, config in visited for param in params if has_sparse_gradient(param)}
    # A bucket of a backward must take no time for the parameters outside it.
    needed = state if slices is None else {p: state[p] for params, _ in visited for p in params if p in state}
    # The kernels find the copies of the rows in these dicts. Step counts and other scalars stay the live ones.
    row_state = needed | {param: dict(state.get(param, {})) for param in configs}
    write_backs: dict[torch.device, list[WriteBack]] = defaultdict(list)

    def select_rows(param: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, torch.Size]:
        if param not in configs:
            return (param, grad, param.shape) if type(param) in _PLAIN_TYPES else local_pair(param, grad)
        # A row may be listed many times, and its sum must not be rounded or overflow.
        grad = grad.detach().float() if grad.itemsize == 2 else grad.detach()
        if configs[param].settings.get(UPDATES_EXPLICIT_ZEROS):
            grad = _replace_explicit_zeros(grad)
        if (keys := _get_row_keys(optimizer, param, grad, configs[param])) is None:
            return param, grad.to_dense(), param.shape
        grad, rows, calls = grad.coalesce(), row_state[param], write_backs[param.device]
        indices, values = grad.indices(), grad.values()
        # A tensor that does not match is omitted, so that the extension reports the state as not ready.
        matching = {key: whole for key in keys if _matches_param(whole := rows.pop(key, None), param)}
        if (name := optimizer.sparse_moment) and name in matching:
            moment, values = _merge_rows(matching.pop(name), grad)
            indices, rows[name] = moment.indices(), moment.values()
            calls.append(partial(state[param].__setitem__, name, moment))
        for key, whole in matching.items():
            if not whole.is_sparse:
                rows[key] = _gather_rows(whole, indices, f"the state {key!r} of {_LABEL}", calls)
        return _gather_rows(param, indices, _LABEL, calls), values, param.shape

    row_counters = row_state if counters is state else counters
    batches, unready = build_batches_from_pairs(ranges, groups, row_state, row_counters, select_rows, slices)
    for batch in batches:
        batch.copy_backs.extend(write_backs[batch.device])
    return batches, unready


def _replace_explicit_zeros(grad: Tensor) -> Tensor:
    """Returns a coalesced copy in which they are the smallest normal fp32 value, whose effect rounds to zero."""
    grad, smallest = grad.coalesce(), torch.finfo(torch.float32).tiny
    values = grad.values() + (complex(smallest, smallest) if grad.is_complex() else smallest)
    return torch.sparse_coo_tensor(grad.indices(), values, grad.shape, is_coalesced=True, check_invariants=False)


def _list_params(
    partition: ParamPartition, groups: list[Group], slices: list[ParamSlice] | None
) -> list[tuple[list[Tensor], GroupConfig]]:
    found = []
    for range_index, offset, length, _ in slices or [ParamSlice(i, 0, 0, 0) for i in range(len(partition.ranges))]:
        group_index, start, end = partition.ranges[range_index][:3]
        stop = start + offset + length if length else end if end >= 0 else None
        found.append((groups[group_index]["params"][start + offset : stop], partition.configs[range_index]))
    return found


def _get_row_keys(optimizer: Optimizer, param: Tensor, grad: Tensor, config: GroupConfig) -> list[str] | None:
    """Returns the keys of the moments and the master, or None if the step must visit every row."""
    settings, all_specs = config.settings, select_variant(config.layouts, param.dim()).get_specs(param)
    specs = [spec for spec in all_specs if spec.granularity is Granularity.ELEMENT]
    has_required = all(_is_known_equal(settings[name], value) for name, value in _REQUIRED_SETTINGS.items())
    decays_all_rows = not (settings["skip_zeros"] or _is_known_equal(settings["weight_decay"], 0))
    if not has_required or decays_all_rows or config.reads_shape or not optimizer.rests_at_zero_gradient(settings):
        return None
    if any(spec.aux_key or (spec.is_paged and param.is_cuda) for spec in specs):  # Rows share scales.
        return None
    keys = [spec.key for spec in specs]
    has_rows = grad.sparse_dim() == 1 if optimizer.sparse_moment in keys else grad.sparse_dim() > 0
    return keys if has_rows and grad.shape == param.shape else None


def _is_known_equal(value: Any, expected: Any) -> bool:
    """False for a setting on a GPU, since reading it would synchronize."""
    return (not isinstance(value, Tensor) or value.is_cpu) and bool(value == expected)


def _matches_param(value: Any, param: Tensor) -> bool:
    if type(value) not in _PLAIN_TYPES or (value.shape, value.device) != (param.shape, param.device):
        return False
    return value.sparse_dim() == 1 if value.is_sparse else value.layout == torch.strided


def _merge_rows(moment: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse copy of the moment that lists the gradient's rows too, and the gradient's values for all of its rows."""
    if not moment.is_sparse:
        check_supported(moment, f"the momentum of {_LABEL}")
    moment = moment.detach().coalesce() if moment.is_sparse else moment.detach().to_sparse(1)
    own, other = moment.indices()[0], grad.indices()[0]
    rows, positions = torch.cat((own, other)).unique(return_inverse=True)

    def scatter_rows(values: Tensor, indices: Tensor) -> Tensor:
        return values.new_zeros((len(rows), *values.shape[1:])).index_copy_(0, indices, values)

    with torch.inference_mode(False):  # The state outlives that mode.
        values = scatter_rows(moment.values(), positions[: len(own)])
        joined = torch.sparse_coo_tensor(
            rows[None].clone(), values, moment.shape, is_coalesced=True, check_invariants=False
        )
    return joined, scatter_rows(grad.values(), positions[len(own) :])


def _gather_rows(whole: Tensor, indices: Tensor, label: str, write_backs: list[WriteBack]) -> Tensor:
    """Also appends the call that writes them back, which must not fail."""
    whole = unwrap_tensor(whole, label).detach()
    check_supported(whole, label)
    check_writable(whole, label)
    materialize(whole)
    if len(indices) == 1:  # These two are faster than general indexing.
        rows = whole.index_select(0, indices[0])
        write_backs.append(partial(whole.index_copy_, 0, indices[0], rows))
    else:
        rows = whole[tuple(indices)]
        write_backs.append(partial(whole.index_put_, tuple(indices), rows))
    return rows
