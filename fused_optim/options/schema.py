"""The specs of all settings of one optimizer class."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fused_optim.groups import Settings
from fused_optim.options.spec import OptionSpec, convert_to_builtin
from mta.tracing import NUMBER_KINDS, get_value_kind


class OptionSchema:
    """Normalizes and validates settings. A key without a spec, such as a scheduler's, is only normalized."""

    def __init__(self, specs: Iterable[OptionSpec], keywords: tuple[str, ...], defaults: Settings) -> None:
        """A later spec replaces an earlier one of the same name. `keywords` and `defaults` are the rule's."""
        self.specs = {spec.name: spec for spec in specs}
        self.traced = tuple(
            spec
            for spec in self.specs.values()
            if (spec.before_rule or spec.after_rule or spec.after_update)
            and not (spec.defers_to_rule and spec.name in keywords)
        )
        """The options that add to the program of a step, in the order of their hooks."""
        for name in keywords:
            self.specs.setdefault(name, OptionSpec(name, value_type=object))
        for name, default in defaults.items():
            self._infer_spec(name, default)

    def _infer_spec(self, name: str, default: Any) -> None:
        """A declared spec holds only if the rule's default satisfies it, so that a rule can use any name."""
        kind = get_value_kind(default)
        value_type = float if kind in NUMBER_KINDS else type(kind) if isinstance(kind, bool | str | tuple) else None
        spec = self.specs.get(name) or OptionSpec(name, value_type=object)
        if value_type not in (None, float if spec.value_type is int else spec.value_type):
            spec = OptionSpec(name, value_type=value_type, is_optional=value_type is not tuple)
        elif value_type is float and not spec.is_valid(default):
            spec = OptionSpec(name)
        self.specs[name] = replace(spec, default=default, is_optional=spec.is_optional or default is None)
        for index, item in enumerate(default if value_type is tuple else ()):
            self._infer_spec(f"{name}[{index}]", item)

    def normalize(self, settings: Mapping[str, Any]) -> Settings:
        """Returns a copy with builtin values. "params" is not copied."""
        return {name: value if name == "params" else self._normalize(name, value) for name, value in settings.items()}

    def _normalize(self, name: str, value: Any) -> Any:
        return self.specs[name].normalize(value) if name in self.specs else convert_to_builtin(value)

    def check(self, settings: Settings, overshoot: float | None) -> None:
        """Raises for an invalid value among normalized `settings`. `overshoot` is as for `OptionSpec.check`."""
        for name, value in settings.items():
            if spec := self.specs.get(name):
                spec.check(value, overshoot)
                if spec.value_type is tuple and value is not None:
                    self.check({f"{name}[{index}]": item for index, item in enumerate(value)}, overshoot)
