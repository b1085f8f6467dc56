"""Finds values in a checkpoint that would make a weight NaN or infinite at the next step."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fused_optim.groups import Settings
from fused_optim.state.param_registry import ParamInfo
from fused_optim.state.parsing import ParsedState
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import StateSpec
from mta.formats.encoded import Encoded


def describe_invalid_values(values: Tensor, spec: StateSpec) -> str | None:
    """Returns what `values` hold that the state `spec` cannot have. A sum of squares may have overflowed."""
    if not values.numel():
        return None
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    lowest, highest = torch.stack(values.aminmax()).tolist()
    if math.isnan(highest):
        return "NaN"
    if spec.kind.sign == "positive":
        return "a negative value" if lowest < 0 else None
    return "infinity" if spec.is_moment and (math.isinf(lowest) or math.isinf(highest)) else None


def describe_invalid_moment(moment: Encoded, spec: StateSpec) -> str | None:
    """As `describe_invalid_values`, for any format."""
    if moment.auxiliary_tensor is None:
        return describe_invalid_values(moment.data, spec)
    # Paged codes go to the GPU, where their scales are. No code is negative or infinite where a value must not be.
    return "NaN" if moment.to(moment.auxiliary_tensor.device).has_nan() else None


def find_corruption(parsed: ParsedState, info: ParamInfo, schema: StateSchema) -> str | None:
    """Returns a description of the first invalid entry of one parameter's state."""
    for name, moment in parsed.moments.items():
        if problem := describe_invalid_moment(moment, schema.specs[name]):
            return f"its {schema.specs[name].torch_key!r} holds {problem}"
    for spec in info.layout.specs:
        value = None if spec.is_moment else parsed.rest.get(spec.key)
        if isinstance(value, Tensor) and value.isnan().any():
            return f"its {spec.key!r} holds NaN"
    return None


def check_no_nan(settings: Settings, label: str) -> None:
    """Raises for NaN, and for an infinite lr. Any other number loads, and a step rejects it if it is out of range."""
    for name, value in settings.items():
        if any(_is_nan(item) or (name == "lr" and item in (math.inf, -math.inf)) for item in tree_leaves(value)):
            raise ValueError(f"{label} is corrupt: its {name!r} is {value}")


def _is_nan(value: Any) -> bool:
    return bool(value.isnan().any()) if isinstance(value, Tensor) else isinstance(value, float) and math.isnan(value)
