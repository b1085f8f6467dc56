"""Parameter groups, and the per-parameter overrides of their settings."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

Settings = dict[str, Any]
"""Hyperparameters and options by name, such as lr and state_format."""
Group = dict[str, Any]
"""An item of `param_groups`: settings, and the parameters under "params"."""
Overrides = dict[Tensor, Settings]

REPLICATED, WORLD = "replicated", "world"
"""The values of `sharded_over` besides a process group."""


def check_unique_params(group: Group, group_index: int) -> None:
    """Raises if `param_groups[group_index]` lists a tensor twice. torch only warns."""
    first_indices: dict[int, int] = {}
    for index, param in enumerate(group["params"]):
        if (first := first_indices.setdefault(id(param), index)) != index:
            raise ValueError(f"param_groups[{group_index}]['params'] lists one tensor at {first} and at {index}")


def iter_params(groups: Iterable[Group]) -> Iterator[Tensor]:
    """Yields the parameters of all `groups`, in order."""
    return chain.from_iterable(group["params"] for group in groups)


def get_first_device(groups: Iterable[Group]) -> torch.device:
    """Returns the device of the first parameter, or the CPU if there is none."""
    return next((param.device for param in iter_params(groups)), torch.device("cpu"))


def attach_overrides(groups: list[Group], overrides: Overrides) -> list[Group]:
    """Returns copies of `groups` with (index, settings) pairs under "overrides", or `groups` if there are none."""
    if not overrides:
        return groups
    by_id = {id(param): changes for param, changes in overrides.items()}  # Hashing a tensor is slow.
    return [
        group | {"overrides": tuple((i, by_id[key]) for i, key in enumerate(map(id, group["params"])) if key in by_id)}
        for group in groups
    ]


def split_by_overrides(group: Group) -> Iterator[tuple[int, int, Settings]]:
    """Yields (start, end, settings) for each range of parameters with the same settings."""
    start, count = 0, len(group["params"])
    for index, changes in group.get("overrides", ()):
        if index >= count:
            break
        if start < index:
            yield start, index, group
        yield index, index + 1, group | changes
        start = index + 1
    if start < count or count == 0:
        yield start, count, group
