"""Reads what apex stores in a group and we store per parameter: the step count and NovoGrad's norms."""

from typing import Any

from torch import Tensor

from fused_optim.groups import Group
from fused_optim.state.spec import State

RUNNING_NORM = "grad_norm_avg"
"""The key of NovoGrad's norm in a parameter's state."""


def get_step(group: Group, index: int) -> Any:
    """Returns the group's count for a parameter, or None. Our adapters record missed steps in "step_lags"."""
    return group["step"] - dict(group.get("step_lags", ())).get(index, 0) if "step" in group else None


def drop_steps(group: Group) -> None:
    """Removes the counts from a loaded group, once they are in its parameters' state."""
    group.pop("step", None)
    group.pop("step_lags", None)


def split_by_width(params: list[Tensor]) -> list[list[Tensor]]:
    """Returns the 16-bit parameters, and then the others. apex has one vector of norms for each list."""
    return [[param for param in params if (param.itemsize == 2) == is_half] for is_half in (True, False)]


def move_norms(group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
    """Moves the norms of a loaded group, if it has any, into its parameters' state."""
    stepped = [param for param in params if param in loaded]
    for norms, owners in zip(group.pop("exp_avg_sq", ()), split_by_width(stepped), strict=False):
        if len(owners) != (count := 0 if norms is None else len(norms)):
            raise ValueError(
                f"the checkpoint has {count} norms in 'exp_avg_sq' for {len(owners)} parameters with state"
            )
        for index, param in enumerate(owners):
            loaded[param][RUNNING_NORM].copy_(norms[index])
