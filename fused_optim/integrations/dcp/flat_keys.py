"""Converts between nested containers and the dotted keys that torch.distributed.checkpoint gives their contents."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor


def flatten_dict(container: Mapping[Any, Any]) -> dict[str, Any]:
    """An empty dict leaves no key. A list counts as one value unless it holds a tensor or a dict."""
    flat: dict[str, Any] = {}
    for key, value in container.items():
        if isinstance(value, list) and any(isinstance(item, Tensor | Mapping) for item in value):
            value = dict(enumerate(value))
        flat |= add_prefix(str(key), flatten_dict(value)) if isinstance(value, Mapping) else {str(key): value}
    return flat


def unflatten_dict(flat: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Undoes `flatten_dict`. The paths of the checkpoint's `stored` entries show which dots are part of a key."""
    return _nest_values({split_key(key, stored[key].path if stored else ()): value for key, value in flat.items()})


def split_key(key: str, path: tuple[Any, ...]) -> tuple[str, ...]:
    """`key` is the end of the dotted `path`. If it starts within an element, the saver had flattened it already."""
    suffixes = (tuple(map(str, path[start:])) for start in range(len(path)))
    return next((suffix for suffix in suffixes if ".".join(suffix) == key), tuple(key.split(".")))


def _nest_values(values: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    children: dict[str, dict[tuple[str, ...], Any]] = {}
    for path, value in values.items():
        children.setdefault(path[0], {})[path[1:]] = value
    container = {}
    for key, by_path in children.items():
        if by_path.keys() == {()}:
            container[key] = by_path[()]
            continue
        inner = _nest_values({path: value for path, value in by_path.items() if path})
        indices = [str(index) for index in range(len(inner))]
        container[key] = [inner[index] for index in indices] if inner.keys() == set(indices) else inner
    return container


def has_dotted_keys(container: Any) -> bool:
    """Whether a key at any depth has a dot, which `unflatten_dict` alone would take for a separator."""
    if isinstance(container, Mapping):
        return any("." in str(key) or has_dotted_keys(value) for key, value in container.items())
    return isinstance(container, list) and any(map(has_dotted_keys, container))


def add_prefix(prefix: str, flat: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy with `prefix` and a dot before each key."""
    return {f"{prefix}.{key}": value for key, value in flat.items()}


def select_prefix(flat: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
    """Returns the entries below a dotted prefix, by the rest of their keys."""
    return group_by_prefix(flat, [prefix]).get(prefix, {}) if prefix else flat


def group_by_prefix(flat: Mapping[Any, Any], prefixes: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Returns the entries under each prefix, by the rest of their keys. A prefix without entries is omitted."""
    prefix_set, found = set(prefixes), dict[str, dict[str, Any]]()
    for key, value in flat.items():
        prefix = str(key).rpartition(".")[0]
        while prefix and prefix not in prefix_set:
            prefix = prefix.rpartition(".")[0]
        if prefix:
            found.setdefault(prefix, {})[key[len(prefix) + 1 :]] = value
    return found
