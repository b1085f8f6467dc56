"""Detects the flat buffers with which trainers replace a model's parameters. They have no per-layer norms."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from fused_optim.groups import Group, iter_params

_NEEDS_UNFLATTENED_PARAMS = "rules such as LAMB and options such as max_unorm need per-layer shapes or norms"


def belongs_to_fsdp1(param: Tensor) -> bool:
    """Whether FSDP1 manages this parameter."""
    return hasattr(param, "_fsdp_flattened")


def _is_fsdp1_buffer(param: Tensor) -> bool:
    return hasattr(param, "_is_flat_param")


def has_fsdp1_shards(params: Sequence[Tensor]) -> bool:
    """Whether FSDP1 has sharded these parameters.

    It flattens every parameter that it shards. With NO_SHARD they keep their shapes or their unsharded size.
    """
    fsdp_params: list[Any] = list(filter(belongs_to_fsdp1, params))
    if fsdp_params and _is_fsdp1_buffer(fsdp_params[0]):
        return any(param.numel() < param._unpadded_unsharded_size.numel() for param in fsdp_params)
    return bool(fsdp_params) and all(param.dim() == 1 for param in fsdp_params)


def has_flattened_params(params: Sequence[Tensor]) -> bool:
    """Whether FSDP1 or DeepSpeed's ZeRO-3 hides the shapes of these parameters."""
    return has_fsdp1_shards(params) or any(_is_fsdp1_buffer(param) or hasattr(param, "ds_shape") for param in params)


def check_fsdp1_group(group: Any) -> None:
    """Raises if `group`, the process group over which FSDP1 shards, is None."""
    if group is None:
        raise ValueError(
            "FSDP1 has sharded these parameters, and a norm needs all shards. Pass FSDP's group as sharded_over="
        )


class OriginalParams:
    """Records the parameters passed to an optimizer, to detect when DeepSpeed or another trainer replaces them."""

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        self._param_ids: set[int] = set()
        self._has_matrix = self._has_fsdp1_buffer = False
        for group in groups:
            self.add(group["params"])

    def add(self, params: list[Tensor]) -> None:
        """Records the parameters of a new group."""
        self._param_ids.update(map(id, params))
        self._has_matrix |= any(param.dim() > 1 for param in params)
        self._has_fsdp1_buffer |= any(map(_is_fsdp1_buffer, params))

    def _count_flat_replacements(self, groups: list[Group]) -> int:
        """The number of flat buffers that have replaced all parameters. Copies with unchanged shapes do not count."""
        count = 0
        for param in iter_params(groups):
            if id(param) in self._param_ids or param.dim() != 1:
                return 0
            count += 1
        return count if self._has_matrix or count < len(self._param_ids) else 0

    def are_replaced(self, groups: list[Group]) -> bool:
        """Whether a trainer has replaced the parameters with flat buffers."""
        return bool(self._count_flat_replacements(groups))

    def check_not_flattened(self, groups: list[Group]) -> None:
        """Raises if `groups` hold flat buffers instead of per-layer parameters."""
        if self._has_fsdp1_buffer:
            raise ValueError(
                f"{_NEEDS_UNFLATTENED_PARAMS}, but FSDP1 has merged the layers into flat parameters. Use FSDP2, or "
                "pass use_orig_params=True to FSDP and its process group to the optimizer as sharded_over="
            )
        if self._count_flat_replacements(groups):
            raise ValueError(
                f"{_NEEDS_UNFLATTENED_PARAMS}, but a trainer such as DeepSpeed has replaced the parameters with flat "
                "buffers. Use FSDP2, DDP or ZeroRedundancyOptimizer, which keep per-layer parameters"
            )

    def check_has_all_gradients(self, groups: list[Group], is_for_rule: bool) -> None:
        """Raises if `groups` hold only one flat buffer, which a trainer swaps for the next between steps."""
        if self._count_flat_replacements(groups) != 1:
            return
        if is_for_rule:
            raise ValueError(
                "this rule has global reductions or global state, but a trainer such as DeepSpeed steps one flat "
                "buffer at a time. Use FSDP2, DDP or ZeroRedundancyOptimizer"
            )
        raise ValueError(
            "max_grad_norm needs all gradients, but a trainer such as DeepSpeed steps one flat buffer at a time. "
            "Clip with the trainer instead: in DeepSpeed, set gradient_clipping"
        )
