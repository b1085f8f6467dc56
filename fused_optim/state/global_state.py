"""State with one value for the whole optimizer. Every group holds the same tensor under its name."""

from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor

from fused_optim.cuda_graphs import is_capturing
from fused_optim.groups import Group
from fused_optim.state.spec import StateSpec


def get_global_state(specs: Iterable[StateSpec], groups: list[Group], device: torch.device) -> dict[str, Tensor]:
    """Returns those tensors, on `device`. The first group's value takes precedence, and may be a plain number."""
    tensors = {}
    for spec in specs:
        value = groups[0][spec.name] if spec.name in groups[0] else _get_initial_value(spec, groups[0])
        if not (type(value) is Tensor and (value.dtype, value.shape, value.device) == (torch.float64, (), device)):
            if is_capturing():
                raise RuntimeError(f"{spec.name} was assigned since the last step; take one more step before capturing")
            with torch.inference_mode(False):
                value = torch.full((), float(value), dtype=torch.float64, device=device)
        for group in groups:
            group[spec.name] = tensors[spec.name] = value
    return tensors


def parse_global_state(spec: StateSpec, groups: list[Group], has_trained: bool) -> float:
    """Returns the value in the groups of a checkpoint. One with no other state may lack it."""
    value = next((group[spec.name] for group in groups if spec.name in group), None)
    if value is None and has_trained:
        raise ValueError(f"the checkpoint's groups lack {spec.name!r}")
    if value is None:
        value = _get_initial_value(spec, groups[0])
    elif isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"the checkpoint's groups have {spec.name}={value!r}; expected a number")
    return float(value)


def _get_initial_value(spec: StateSpec, group: Group) -> float:
    return float(group[spec.initial] if isinstance(spec.initial, str) else spec.initial)
