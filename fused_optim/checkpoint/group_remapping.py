"""Regroups a checkpoint, so that what a group stores by index follows its parameter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fused_optim.checkpoint import saved_groups
from fused_optim.groups import Group, Settings
from fused_optim.options.registry import LAYOUT_DEFAULTS

_INDEXED_KEYS = ("params", "param_names", "overrides", "step_lags", "exp_avg_sq")


class _SavedParam(NamedTuple):
    """A parameter's saved group, and what that group held for it."""

    group: Group
    override: Settings | None
    step: int | None


def has_our_groups(optimizer: Any) -> bool:
    """True for our optimizers, and for any wrapper that shows their groups."""
    return all(group.keys() >= LAYOUT_DEFAULTS.keys() for group in optimizer.param_groups)


def is_saved_by_us(group: Any) -> bool:
    """Whether this is a group from a checkpoint of one of our optimizers."""
    return (
        isinstance(group, Mapping)
        and isinstance(group.get("format_version"), int)
        and isinstance(group.get("overrides"), str)
    )


def remap_groups(saved: Mapping[str, Any], keys_by_group: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Returns the checkpoint for groups that list these keys. A group takes its first parameter's settings."""
    saved_params = _index_params(saved["param_groups"])
    groups = []
    for group_index, keys in enumerate(keys_by_group):
        found = {index: saved_params[key] for index, key in enumerate(keys) if key in saved_params}
        is_same_empty_group = not keys and len(keys_by_group) == len(saved["param_groups"])
        source = (
            next(iter(found.values())).group
            if found
            else saved["param_groups"][group_index]
            if is_same_empty_group
            else {}
        )
        groups.append(_build_group(source, list(keys), found))
    state = {key: saved["state"][key] for keys in keys_by_group for key in keys if key in saved["state"]}
    return {"state": state, "param_groups": groups}


def _index_params(groups: Iterable[Group]) -> dict[Any, _SavedParam]:
    saved_params: dict[Any, _SavedParam] = {}
    for group in groups:
        overrides, lags = saved_groups.parse_overrides(group.get("overrides", ())), dict(group.get("step_lags", ()))
        for index, key in enumerate(group["params"]):
            step = int(group["step"]) - lags.get(index, 0) if "step" in group else None
            saved_params.setdefault(key, _SavedParam(group, overrides.get(index), step))
    return saved_params


def _build_group(source: Group, keys: list[Any], saved_params: dict[int, _SavedParam]) -> Group:
    group = {key: value for key, value in source.items() if key not in _INDEXED_KEYS} | {"params": keys}
    overrides = tuple(
        (index, saved_param.override) for index, saved_param in saved_params.items() if saved_param.override
    )
    group["overrides"] = saved_groups.serialize_overrides(overrides)
    if "step" in source:
        step = int(source["step"])
        group["step_lags"] = tuple(
            (index, step - saved_param.step)
            for index, saved_param in saved_params.items()
            if saved_param.step not in (None, step)
        )
    # These are NovoGrad's norms. Our adapter saves each in its parameter's state too, but apex does not.
    if keys and "exp_avg_sq" in source and "format_version" not in source:
        if keys != list(source["params"]):
            raise ValueError(
                "apex saved NovoGrad's norms by index, so the optimizer must list its parameters as the checkpoint "
                f"does: {', '.join(map(repr, source['params']))}"
            )
        group["exp_avg_sq"] = source["exp_avg_sq"]
    return group
