"""What follows from a group's settings: the programs of its step, their numbers, and the layout of its state."""

from collections.abc import Hashable, Iterable, MutableSequence, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from torch import Tensor

from fused_optim.groups import Group, Settings
from fused_optim.options.registry import LAYOUT_DEFAULTS
from fused_optim.rule import Rule, get_rule
from fused_optim.state.layout import StateLayout, add_matrix_layout, build_layout
from fused_optim.step.grad_scaling import NormMode
from fused_optim.step.program import StepProgram, StepVariants, get_step_programs, get_trace_cache
from fused_optim.step.protocol import Optimizer
from mta.caching import cached_property
from mta.tracing import flatten_settings, is_internal

# A scheduler that cycles the momentum gives new settings at every step.
_SPARE_CAPACITY = 1024


class GroupConfig:
    """All that a step needs to know about parameters with the same settings. Tuples are by variant."""

    def __init__(self, rule: Rule, settings: Settings) -> None:
        """`settings` are normalized and complete, as `FusedOptimizer.rule_settings` returns them."""
        self._rule, self.settings = rule, settings
        self.programs = get_step_programs(rule, settings, NormMode.NONE)
        # A parameter that the rule does not support raises only when it has a gradient.
        supported = next(each for each in self.programs if isinstance(each, StepProgram))
        self.layouts = tuple(
            self._build_layout(each if isinstance(each, StepProgram) else supported) for each in self.programs
        )

    @cached_property
    def programs_with_norm(self) -> StepVariants:
        """For a step that computes the norm of all gradients."""
        return get_step_programs(self._rule, self.settings, NormMode.MEASURED)

    @cached_property
    def programs_with_given_norm(self) -> StepVariants:
        """For a step that has computed that norm in an earlier launch."""
        return get_step_programs(self._rule, self.settings, NormMode.GIVEN)

    @cached_property
    def has_matrix_functions(self) -> bool:
        """Whether any variant calls one."""
        return any(layout.matrices for layout in self.layouts)

    @property
    def reads_shape(self) -> bool:
        """Whether the rule uses the exact ndim, a size or a step input."""
        return len(self.programs) > 2

    @cached_property
    def numbers(self) -> Settings:
        """What the programs read by name, except for lr."""
        return {name: value for name, value in flatten_settings(self.settings).items() if name != "lr"}

    def _build_layout(self, step: StepProgram) -> StateLayout:
        settings = self.settings
        specs = [
            replace(x, initial=float(settings[x.initial])) if isinstance(x.initial, str) else x for x in step.specs
        ]
        is_row_major = step.program.needs_matrix_shape or any(spec.granularity.is_factored for spec in specs)
        options = {name: tuple(x) if isinstance(x := settings[name], list) else x for name in LAYOUT_DEFAULTS}
        layout = build_layout(self._rule.state_schema, tuple(specs), is_row_major, step.reads_step, **options)
        if step.matrix_program:
            return add_matrix_layout(layout, tuple(specs), settings, self._rule.get_matrix_shape)
        return layout


class GroupConfigCache:
    """Finds configs by the values of their settings, because building one costs more than updating a small tensor."""

    def __init__(self, keys: Iterable[str], overshoot: float | None) -> None:
        """`overshoot` is as for `OptionSpec.check`."""
        self._overshoot = overshoot
        self._keys = [key for key in keys if key != "lr"]
        self._get_values = itemgetter(*self._keys)
        self._configs: dict[Hashable, GroupConfig] = {}
        self._internal_function: object = None
        """The rule, if it is a built-in one, which reads no external value."""
        self._traces_version: tuple[Rule, int] | None = None
        self.has_seen_mutable = False
        """Set when a group has a setting that can change in place. The caller resets it."""

    def discard_stale_configs(self, optimizer: Optimizer) -> bool:
        """Returns whether the rule, or a value that it reads such as a global, has changed since the last call."""
        if optimizer.rule is self._internal_function:  # This saves 1 µs per step.
            return False
        rule = get_rule(optimizer.__class__)
        self._internal_function = rule.function if is_internal(rule.function) else None
        version = rule, get_trace_cache(rule).check_external_values()
        if is_stale := version != self._traces_version:
            self._traces_version = version
            self._configs.clear()
        return is_stale

    def get_config(self, optimizer: Optimizer, group: Group) -> GroupConfig:
        """Raises for invalid settings, which may have been assigned at any time."""
        values = self._get_values(group)
        types = tuple(map(type, values))  # A rule can distinguish 1, 1.0 and True, which are equal as keys.
        try:
            return self._configs[values, types]
        except KeyError:
            items = (item for value in values for item in (value if isinstance(value, tuple) else (value,)))
            is_mutable = any(isinstance(item, (Tensor, MutableSequence)) for item in items)
        except TypeError:  # A list is not hashable.
            is_mutable = True
        self.has_seen_mutable |= is_mutable
        key = _make_key(values) if is_mutable else values, types
        if key not in self._configs:
            self._configs[key] = self._build_config(optimizer, dict(zip(self._keys, values, strict=True)))
        return self._configs[key]

    def _build_config(self, optimizer: Optimizer, settings: Settings) -> GroupConfig:
        rule, group_count = get_rule(optimizer.__class__), len(getattr(optimizer, "param_groups", ()))
        # With less capacity than one pass over the groups needs, each pass would rebuild every config.
        if len(self._configs) >= group_count + len(optimizer.param_overrides) + _SPARE_CAPACITY:
            self._configs.clear()
        rule.option_schema.check(settings := rule.option_schema.normalize(settings), self._overshoot)
        common = {"weight_decay": 0, "decoupled_weight_decay": optimizer.decouples_weight_decay, "maximize": False}
        settings = common | rule.defaults | optimizer.rule_settings(settings)
        if missing := [name for name in rule.keywords if name not in settings and name != "lr"]:
            raise TypeError(f"{type(optimizer).__name__} needs a value for {', '.join(missing)}")
        return GroupConfig(rule, settings)


def _make_key(value: Any) -> Hashable:
    """Identifies the current contents of a value that can change in place, such as a list or a tensor."""
    if value is None or isinstance(value, (float, int, str)):
        return value
    if isinstance(value, Tensor):  # The config keeps it alive, and the kernel reads it at each step.
        return id(value), _make_key(value.tolist()) if value.is_cpu else None
    if hasattr(value, "tolist"):
        return _make_key(value.tolist())
    return tuple(map(_make_key, value)) if isinstance(value, Sequence) else repr(value)
