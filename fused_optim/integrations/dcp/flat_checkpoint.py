"""The form that `flatten_optimizer_state_dict` gives: one dict of "state.<name>.<key>" and "param_groups.<name>.<key>".

Each parameter is saved as a group of its own. "state.<name>" and "param_groups.<name>" are there too, as dicts.
They hold the entries that have dots in their own keys, and those that a load cannot add to the outermost dict.
"""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from itertools import groupby
from typing import Any

from fused_optim.checkpoint import group_remapping
from fused_optim.groups import Group
from fused_optim.integrations.dcp import flat_keys

SAVED_INDEX = "index_in_checkpoint"
"""A load records under this key of a parameter's group where the parameter came in the order of saving."""
IS_SEPARATED = "is_separated"
"""Marks a group of one parameter. Other savers, such as torchtitan, repeat the whole group under each of its names."""


def flatten_checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a checkpoint whose parameters have names to this form."""
    names = [name for group in saved["param_groups"] for name in group["params"]]
    separated = group_remapping.remap_groups(saved, [[name] for name in names])
    flat: dict[str, Any] = {}
    for name, group in zip(names, separated["param_groups"], strict=True):
        del group["params"]
        put_entries(flat, f"state.{name}", separated["state"].get(name, {}), {})
        put_entries(flat, f"param_groups.{name}", group | {IS_SEPARATED: True}, {})
    return flat


def put_entries(
    flat: MutableMapping[str, Any], prefix: str, entries: Mapping[str, Any], previous: Mapping[str, Any],
    has_fixed_keys: bool = False,
) -> None:  # fmt: skip
    """Replaces one state or group, which has the `previous` keys below `prefix`, by the nested `entries`."""
    for key in previous:
        if has_fixed_keys:
            flat[f"{prefix}.{key}"] = {}  # An empty dict reads nothing.
        else:
            del flat[f"{prefix}.{key}"]
    flat[prefix] = {}
    for key, value in entries.items():
        leaves = flat_keys.flatten_dict({key: value})
        if flat_keys.has_dotted_keys({key: value}) or (has_fixed_keys and not leaves.keys() <= previous.keys()):
            flat[prefix][key] = value
        else:
            flat.update(flat_keys.add_prefix(prefix, leaves))


def get_entries(flat: Mapping[str, Any], prefixes: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """The inverse of `put_entries`. Returns the entries below each prefix that has any, by that prefix's value."""
    found = flat_keys.group_by_prefix(flat, prefixes)
    for prefix in found:
        found[prefix] = flat_keys.unflatten_dict(flat_keys.flatten_dict(found[prefix]))
    for prefix in filter(prefixes.__contains__, flat):
        found[prefix] = found[prefix] | flat[prefix] if found.get(prefix) else flat[prefix].copy()
    return {prefixes[prefix]: entries for prefix, entries in found.items() if entries}


def get_saved_names(flat: Mapping[Any, Any]) -> list[str]:
    """Returns those of the parameters of our optimizers."""
    marked = [str(key).removesuffix(".format_version") for key in flat if str(key).endswith(".format_version")]
    return [
        prefix.removeprefix("param_groups.")
        for prefix, group in flat_keys.group_by_prefix(flat, marked).items()
        if prefix.startswith("param_groups.") and group_remapping.is_saved_by_us(group)
    ]


def unflatten_checkpoint(flat: Mapping[str, Any], names_by_group: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Returns the nested form, for the names that it has. Its groups are not yet those of `names_by_group`."""
    all_names = [name for names in names_by_group for name in names]
    state, groups = (get_entries(flat, {f"{key}.{x}": x for x in all_names}) for key in ("state", "param_groups"))
    indices = {name: group.pop(SAVED_INDEX, index) for index, (name, group) in enumerate(groups.items())}
    # Where a whole group is repeated, only the order of its names tells their indices in it.
    group_keys = {
        name: name if group.pop(IS_SEPARATED, is_separated(group)) else (group.get("overrides"), group.get("step_lags"))
        for name, group in groups.items()
    }
    saved_groups: list[Group] = []
    for names in names_by_group:
        in_saved_order = sorted(groups.keys() & names, key=indices.__getitem__)
        for _, consecutive in groupby(in_saved_order, key=group_keys.__getitem__):
            group_names = list(consecutive)
            saved_groups.append(groups[group_names[0]] | {"params": group_names})
    return {"state": state, "param_groups": saved_groups}


def is_separated(keys: Iterable[str]) -> bool:
    """Takes the keys of a group in the order of saving. Before version 4, only that order tells."""
    markers = [key for key in keys if key in ("format_version", "overrides", IS_SEPARATED)]
    return IS_SEPARATED in markers or markers == ["format_version", "overrides"]
