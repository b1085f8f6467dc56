"""Keys that a group accepts but stores under another name, or not at all. None of them is ignored."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fused_optim.groups import Group, Settings
from fused_optim.options.spec import convert_to_builtin

Alias = str | Callable[[Any, Settings], Settings]
"""The key that stores the value, or a function of the value and the group that returns settings."""
Aliases = dict[str, Alias]


def make_fixed_aliases(**supported: Any) -> Aliases:
    """For options of which a group supports only one value."""

    def check_value(name: str, value: Any, _: Settings) -> Settings:
        if value != supported[name]:
            raise ValueError(f"a group of this optimizer cannot have {name}={value!r}, only {supported[name]!r}")
        return {}

    return {name: partial(check_value, name) for name in supported}


def make_beta_aliases(first: str, second: str) -> Aliases:
    """For two arguments that the groups store as `betas`."""
    return {
        first: lambda value, group: {"betas": (value, group["betas"][1])},
        second: lambda value, group: {"betas": (group["betas"][0], value)},
    }


def resolve_aliases(group: Group, aliases: Aliases) -> None:
    """Replaces each alias in place, since a scheduler or a wrapper may hold the dict. An error changes nothing."""
    if group.keys().isdisjoint(aliases):
        return
    resolved = {name: value for name, value in group.items() if name not in aliases}
    for name, alias in aliases.items():
        if name in group:
            value = convert_to_builtin(group[name])
            resolved |= {alias: value} if isinstance(alias, str) else alias(value, resolved)
    for name in group.keys() - resolved.keys():
        del group[name]
    group.update(resolved)
