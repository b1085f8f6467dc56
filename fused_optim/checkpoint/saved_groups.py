"""The saved form of parameter groups. docs/formats.md specifies it."""

import json
from typing import Any

from fused_optim.groups import Group, Settings
from fused_optim.options.registry import IGNORED_OPTIONS, OPTIMIZER_DEFAULTS, OPTIONS
from fused_optim.options.schema import OptionSchema

FORMAT_VERSION = 4
_OMITTED_KEYS = {*IGNORED_OPTIONS, *OPTIMIZER_DEFAULTS, "differentiable", "format_version"}
_NOT_RESTORED = {spec.name for spec in OPTIONS if spec.scope == "layout" or not spec.is_restored}
_SWITCHED_OPTIONS = {spec.name: spec for spec in OPTIONS if spec.scope == "group"}

IndexedOverrides = tuple[tuple[int, Settings], ...]


def save_group(group: Group, overrides: IndexedOverrides, schema: OptionSchema) -> Group:
    """Returns a copy with builtin values, its overrides, and the format version."""
    settings = schema.normalize({key: value for key, value in group.items() if key not in _OMITTED_KEYS})
    return settings | {"overrides": serialize_overrides(overrides), "format_version": FORMAT_VERSION}


def serialize_overrides(overrides: IndexedOverrides) -> str:
    """Returns JSON, since torch.distributed.checkpoint restores only the items of a container that the loader has."""
    return json.dumps(overrides, default=float)


def parse_overrides(saved: Any) -> dict[int, Settings]:
    """The inverse of `serialize_overrides`. It also takes the pairs themselves."""
    return {
        index: {key: tuple(value) if isinstance(value, list) else value for key, value in changes.items()}
        for index, changes in (json.loads(saved) if isinstance(saved, str) else saved)
    }


def _select_kept(live: Settings, saved: Settings) -> Settings:
    """Returns the live settings that a checkpoint does not replace. It cannot turn off an option, such as ema_decay."""

    def is_off(key: str) -> bool:
        spec = _SWITCHED_OPTIONS[key]
        return not spec.is_enabled(spec.normalize(saved.get(key, spec.default)))

    return {
        key: value for key, value in live.items() if key in _NOT_RESTORED or (key in _SWITCHED_OPTIONS and is_off(key))
    }


def load_group(saved: Group, live: Group, label: str) -> Group:
    """Returns the saved settings, with the live ones for what is not restored and for whatever `saved` lacks."""
    if (version := saved.get("format_version", FORMAT_VERSION)) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{label} has format version {version!r}; this fused-optim reads up to {FORMAT_VERSION}")
    if (count := len(saved["params"])) != len(live["params"]):
        raise ValueError(f"{label} has {count} parameters, but the optimizer's group has {len(live['params'])}")

    group = {key: value for key, value in live.items() if key not in ("step", "differentiable")}
    group |= {key: value for key, value in saved.items() if key not in _OMITTED_KEYS} | _select_kept(live, saved)
    overrides = parse_overrides(group.get("overrides", ()))
    for index, changes in live.get("overrides", ()):
        overrides[index] = changes | (saved_changes := overrides.get(index, {})) | _select_kept(changes, saved_changes)
    if unknown := overrides.keys() - range(count):
        raise ValueError(f"{label} has overrides for positions {sorted(unknown)}, where it has no parameters")
    return group | {"overrides": tuple(sorted(overrides.items()))}
