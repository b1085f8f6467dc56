"""The definition of one option or hyperparameter, and the normalization and validation of its values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, Literal

from torch import Tensor

from fused_optim.options.context import StepContext
from fused_optim.state.spec import StateSpec
from mta.runtime.tensors import check_device
from mta.tracing import get_value_kind

TraceHook = Callable[[StepContext], object] | None

_BUILTIN_TYPES = frozenset((float, int, bool, str, bytes, type(None)))
_TYPE_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}


@dataclass(frozen=True)
class OptionSpec:
    """Everything about one setting. A setting with trace hooks is enabled when it differs from its default."""

    name: str
    """An item of a tuple has a spec of its own, with a name such as "betas[0]"."""
    default: Any = None
    value_type: type = float
    """bool, int, float, str, tuple, or object for any hashable value. A float may also be a 1-element tensor."""
    interval: str | None = None
    """The valid numbers, such as "[0, 1)"."""
    max_overshoot: float = 0
    """How far below 0 a scheduler may take it, for formulas that still hold there."""
    is_optional: bool = False
    """Whether it may be None."""
    may_be_sequence: bool = False
    """Whether it may have several numbers, unless the rule's default has one."""
    is_static: bool = False
    """Whether the host must read a float, so that it cannot be a GPU tensor. That holds for every bool and int."""
    scope: Literal["group", "layout", "optimizer"] = "group"
    """A "layout" option is a group's, and selects how state is stored. An "optimizer" option holds for all groups."""
    is_restored: bool = True
    """If false, loading a checkpoint keeps the optimizer's value, as it does for every "layout" option."""
    supports_sparse: bool = False
    """Whether its hooks give the same result when a sparse step omits the rows without a gradient."""
    defers_to_rule: bool = False
    """If true, it is not applied around a rule that has it as a keyword."""
    state: tuple[StateSpec, ...] = ()
    """What each parameter stores while it is enabled."""
    outputs: tuple[str, ...] = ()
    """The names of the per-parameter values that it reports."""
    before_rule: TraceHook = None
    """May change the gradient."""
    after_rule: TraceHook = None
    """May change the update."""
    after_update: TraceHook = None
    """Sees the new weight."""

    def is_enabled(self, value: Any) -> bool:
        """Whether `value` differs from the default. It never reads a GPU tensor."""
        return value is not None if self.default is None else bool(value != self.default)

    def normalize(self, value: Any) -> Any:
        """Converts `value` to a builtin type. An invalid value is returned for `check` to reject."""
        if self.value_type is tuple and getattr(value, "ndim", 0) == 1:
            value = tuple(value)
        value = convert_to_builtin(value)
        if self.value_type is not bool and self.value_type is not int:
            return value
        if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
            value = value.item()
        if self.value_type is int:
            return int(value) if isinstance(value, float) and value.is_integer() else value
        if self.is_optional:  # Such a switch may also take a number, as in `clip=False` or `clip=0.25`.
            return bool(value) if isinstance(value, int | float) and value in (0, 1) else value
        return bool(value) if isinstance(value, int | float | None) else value

    def check(self, value: Any, overshoot: float | None = 0) -> None:
        """Raises for an invalid normalized value. With `overshoot=None`, only a layout must be in its interval."""
        if value is None and self.is_optional:
            return
        if self.value_type is object:
            if not isinstance(get_value_kind(value), Hashable):
                raise TypeError(f"{self.name} must be a number, a string or a tuple of those, not {value!r}")
        elif self.value_type is tuple:
            if not isinstance(value, tuple | list) or (self.default and len(value) != len(self.default)):
                count = f"{len(self.default)} " if self.default else ""
                raise ValueError(f"{self.name} must be a sequence of {count}numbers, not {value!r}")
        elif self.may_be_sequence and isinstance(value, tuple | list) and self.default is None:
            for item in value:
                self.check(item, overshoot)
        elif (scalar := self._read_scalar(value)) is not None:
            checks_interval = overshoot is not None or self.scope == "layout"
            if checks_interval and self.interval:
                self._check_interval(scalar, self.interval, min(overshoot or 0, self.max_overshoot))

    def is_valid(self, value: Any) -> bool:
        """Whether `check` accepts the number `value`."""
        try:
            self.check(self.normalize(value))
        except ValueError:
            return False
        return True

    def _read_scalar(self, value: Any) -> Any:
        """Checks the type. Returns None for a GPU tensor, because reading it would synchronize."""
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"Tensor {self.name} must be 1-element, not of shape {tuple(value.shape)}")
            check_device(value.device, self.name)
            if not value.is_cpu and (self.is_static or self.value_type is not float):
                raise TypeError(
                    f"{self.name} selects the kernels of a step, so it cannot be a tensor on {value.device}"
                )
            if not value.is_cpu:
                return None
            value = value.item()
        # `ema_decay=True` is more likely a mistake than a way to write 1.0.
        is_misused_switch = isinstance(value, bool) and self.is_optional and self.interval
        if is_misused_switch or not isinstance(value, str if self.value_type is str else int | float):
            expected = _TYPE_DESCRIPTIONS[self.value_type] + (", or None" if self.is_optional and self.interval else "")
            raise TypeError(f"{self.name} must be {expected}, not {value!r}")
        return value

    def _check_interval(self, number: float, interval: str, overshoot: float) -> None:
        lower, upper = map(float, interval[1:-1].split(","))
        is_above = number > lower - overshoot or (interval[0] == "[" and number == lower)
        is_below = number < upper or (interval[-1] == "]" and number == upper)
        if not (is_above and is_below and (self.value_type is not int or isinstance(number, int))):
            expected = f"{'an integer ' if self.value_type is int else ''}in {interval}"
            raise ValueError(f"Invalid {self.name}: {number}; it must be {expected}{', or None' * self.is_optional}")


def convert_to_builtin(value: Any) -> Any:
    """Converts a value of numpy or OmegaConf to types that `torch.load(weights_only=True)` opens. Tensors stay."""
    if type(value) in _BUILTIN_TYPES or isinstance(value, Tensor):
        return value
    if hasattr(value, "ndim") and hasattr(value, "tolist"):
        value = tuple(value.tolist()) if value.ndim else value.tolist()
    if isinstance(value, Enum) and isinstance(value, str):
        return value.value
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {key: convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (list if isinstance(value, list) else tuple)(map(convert_to_builtin, value))
    return value
