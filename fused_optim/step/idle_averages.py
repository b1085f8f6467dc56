"""Moves the average of `ema_decay` toward each weight that had no gradient, which the step's kernels do not visit."""

from collections import defaultdict
from collections.abc import Container
from functools import cache
from typing import Any

from torch import Tensor

from fused_optim.options.ema import EMA, compute_average
from fused_optim.state.masters import get_encoded_weight
from fused_optim.state.param_registry import is_trainable
from fused_optim.state.store import StateStore
from fused_optim.step.partition import ParamPartition
from mta.formats.registry import Format
from mta.kernel import Kernel
from mta.runtime.launch import OperandSource
from mta.runtime.operands import ListSpec
from mta.tracing import Proxy


@Kernel
def _update_averages(average: Proxy, weight: Proxy, *, decay: Proxy, is_skipped: Proxy) -> None:
    average.copy_(compute_average(average, weight, decay).where(is_skipped == 0, average))


@cache
def _get_list_spec(weight_format: Format) -> ListSpec:
    has_master = weight_format.auxiliary_dtype is not None
    weight = OperandSource(1, 2 if has_master else -1, [weight_format.name])
    return ListSpec(2 + has_master, (OperandSource(0, -1, ["fp32"]), weight))


def find_averaged_ranges(partition: ParamPartition) -> list[int]:
    """Returns the indices of the ranges that have `ema_decay` on."""
    return [index for index, config in enumerate(partition.configs) if EMA in config.layouts[0].specs]


def update_idle_averages(
    store: StateStore, partition: ParamPartition, range_index: int, updated_ids: Container[int], is_skipped: Any
) -> None:
    """`updated_ids` are those of the parameters whose gradients a step in backward has freed."""
    groups, (group_index, start, end) = store.registry.param_groups, partition.ranges[range_index][:3]
    scalars = {"decay": partition.configs[range_index].settings["ema_decay"], "is_skipped": is_skipped}
    rows_by_kernel: dict[tuple[Format, Any], list[list[Tensor]]] = defaultdict(list)
    for offset, param in enumerate(groups[group_index]["params"][start : None if end < 0 else end]):
        if param.grad is not None or id(param) in updated_ids or EMA.name not in store.state.get(param, ()):
            continue
        if not is_trainable(param):
            continue
        info = partition.get_param_info(groups, range_index, offset)
        weight, average = get_encoded_weight(store, info), store.parse(param, (EMA,), info.label).moments[EMA.name].data
        row = [average.to(weight.data.device, non_blocking=True), *weight.get_tensors()]
        if row[0] is average:
            rows_by_kernel[weight.format, average.device].append(row)
        else:  # It is paged, or a trainer has moved it.
            _launch_update(weight.format, [row], scalars)
            average.copy_(row[0], non_blocking=average.is_pinned())
    for (weight_format, _), rows in rows_by_kernel.items():
        _launch_update(weight_format, rows, scalars)


def _launch_update(weight_format: Format, rows: list[list[Tensor]], scalars: dict[str, Any]) -> None:
    device = rows[0][0].device
    arguments = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in scalars.items()}
    lists = list(map(list, zip(*rows, strict=True)))
    _update_averages.specialize(_get_list_spec(weight_format)).launch(None, lists, arguments)
