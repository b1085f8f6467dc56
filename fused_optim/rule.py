"""What an optimizer class declares: its rule, the kinds of its state, and the specs of its settings."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

import torch

from fused_optim.checkpoint.foreign.bitsandbytes import NUMBERED_SCALES, NUMBERED_VALUES
from fused_optim.groups import Settings
from fused_optim.options.registry import GROUP_DEFAULTS, HYPERPARAMETERS, IGNORED_OPTIONS, OPTIMIZER_DEFAULTS, OPTIONS
from fused_optim.options.schema import OptionSchema
from fused_optim.state.schema import StateNaming, StateSchema
from fused_optim.state.spec import KINDS, MASTER_KEYS, STEP, OwnShape, StateSpec
from mta.caching import COMPILER_LOCK
from mta.tracing import Granularity, is_internal, make_rule_error, register_internal_package

register_internal_package("fused_optim")

_RESERVED_STATE = {"step", "block_order", *MASTER_KEYS, *(spec.name for option in OPTIONS for spec in option.state)}
_RESERVED_SETTINGS = {
    "params", "param_names", "overrides", "format_version", "step", "maximize", "differentiable", "set_grad_none",
    *OPTIMIZER_DEFAULTS, *IGNORED_OPTIONS,
}  # fmt: skip
# State of the kind "optimizer" is stored in the groups, and is passed to a launch beside these arguments.
_RESERVED_GLOBAL_STATE = {
    *_RESERVED_SETTINGS, *GROUP_DEFAULTS, "lr", "initial_lr", "weight_decay",
    "decoupled_weight_decay", "grad_norm", "step_skipped", "grad_scale", "loss_scale", "found_inf",
}  # fmt: skip
# Arguments are passed by position, so one of these names at the wrong index would go unnoticed.
_ARGUMENT_INDICES = {
    "self": -1, "cls": -1,
    "g": 0, "grad": 0, "gradient": 0, "p": 1, "param": 1, "parameter": 1, "weight": 1, "state": 2,
}  # fmt: skip


class StateKind(NamedTuple):
    """An entry of `state_kinds` that needs more than the name of its kind."""

    kind: str
    initial: float | str = 0
    """Its value before the first step, or the name of the setting that gives it. A "weight" starts as the weight."""
    switch: str | None = None
    """The setting that enables it. A checkpoint in which that is off, or missing, may lack this state."""
    restarts_count: bool = False
    """Whether `state.step` restarts from 1 when a setting enables this state."""
    variance_of: tuple[str, str] | None = None
    """For a variance: the names of the mean square and the mean. `optimizer.state` shows it as that mean square."""
    shape: OwnShape | None = None
    """Its shape for each matrix, if that is not the parameter's. A dimension is a number, "rows", "columns" or the name
    of a setting. It may also be a function of the matrix's shape and the settings."""
    is_cumulative: bool = False
    """For a moment that does not decay, such as a sum or a maximum. Quantized formats then keep it from drifting."""


class AtRate(NamedTuple):
    """What a rule returns if it computes its own learning rate. `rate` replaces lr, also in the weight decay."""

    direction: Any
    """None if the rule has changed `param` in place."""
    rate: Any
    """One number, for this tensor or for all."""


@dataclass(frozen=True, eq=False)
class Rule:
    """The validated declarations of one class."""

    function: FunctionType
    keywords: tuple[str, ...]
    defaults: Settings
    """Of the keywords that have one."""
    state_specs: dict[str, StateSpec]
    """Only the rule's own."""
    state_kinds: dict[str, Any]
    """A copy of the declaration of `state_specs`."""
    step_inputs: dict[str, torch.dtype]
    """The dtypes of the keywords that are arguments of `step`. They are not among `keywords`."""
    state_schema: StateSchema
    option_schema: OptionSchema
    get_matrix_shape: Callable[[tuple[int, ...], Settings], tuple[int, ...]]

    @property
    def global_state(self) -> list[StateSpec]:
        """The state of the kind "optimizer"."""
        return [spec for spec in self.state_specs.values() if spec.granularity is Granularity.GLOBAL]


_RULES: dict[type, Rule] = {}


def get_rule(cls: Any) -> Rule:
    """Raises for a mistake in the declarations of an optimizer class. Tracing finds those in the rule's body."""
    rule = _RULES.get(cls)
    if rule and rule.function is cls.rule and rule.state_kinds == cls.state_kinds:
        return rule
    with COMPILER_LOCK:
        if _RULES.get(cls) is rule:  # Otherwise another thread has just parsed them.
            _RULES[cls] = _parse_declarations(cls)
        return _RULES[cls]


def _parse_declarations(cls: Any) -> Rule:
    class_name, function, state_kinds = cls.__name__, getattr(cls, "rule", None), cls.state_kinds
    option_specs = [spec for base in reversed(cls.__mro__) for spec in vars(base).get("option_specs", ())]
    if not isinstance(function, FunctionType):
        raise TypeError(
            f"{class_name} needs a static method `rule(grad, param, state, *, ...)`; see docs/custom-rules.md"
        )
    keywords, defaults = _parse_signature(function, cls.aliases)
    step_inputs = _parse_step_inputs(class_name, getattr(cls, "step_inputs", {}), keywords)
    keywords = tuple(name for name in keywords if name not in step_inputs)
    defaults = {name: value for name, value in defaults.items() if name not in step_inputs}
    if not isinstance(state_kinds, Mapping):
        raise TypeError(f"{class_name}.state_kinds must be a dict, not {state_kinds!r}")
    specs = {name: _parse_state_kind(class_name, name, declared, keywords) for name, declared in state_kinds.items()}
    _check_unambiguous_names(class_name, specs)
    group_options = (spec for spec in OPTIONS if spec.scope != "optimizer")
    option_schema = OptionSchema((*group_options, *HYPERPARAMETERS, *option_specs), keywords, defaults)
    option_state = [spec for option in option_schema.specs.values() for spec in option.state]
    # Kernels index the state in this order: scalars, quantizable moments, other moments, factored state.
    ordered = sorted((STEP, *specs.values(), *option_state), key=_get_sort_key)
    shaped = [spec for spec in ordered if spec.shape is not None]
    state_schema = StateSchema(
        [spec for spec in ordered if spec.shape is None],
        cls.state_naming,
        StateSchema(shaped, StateNaming()) if shaped else None,
    )
    return Rule(
        function, keywords, defaults, specs, dict(state_kinds), step_inputs, state_schema, option_schema,
        cls.get_matrix_shape,
    )  # fmt: skip


def _get_sort_key(spec: StateSpec) -> tuple[bool, ...]:
    return spec.granularity is not Granularity.TENSOR, not spec.kind.sign, not spec.is_moment


def _parse_signature(function: FunctionType, aliases: Collection[str]) -> tuple[tuple[str, ...], Settings]:
    parameters = list(inspect.signature(function).parameters.values())
    keywords = tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    is_misplaced = any(
        _ARGUMENT_INDICES.get(each.name, index) != index or each.default is not each.empty
        for index, each in enumerate(positional)
    )
    if len(positional) != 3 or len(parameters) != 3 + len(keywords) or is_misplaced:
        message = "a rule is a static method that takes grad, param and state, and then settings after a *"
        raise make_rule_error(message, function)
    if reserved := {*_RESERVED_SETTINGS, *(() if is_internal(function) else aliases)}.intersection(keywords):
        raise make_rule_error(f"a setting cannot be named {min(reserved)!r}, which the optimizer uses itself", function)
    return keywords, {each.name: each.default for each in parameters if each.default is not each.empty}


def _parse_step_inputs(class_name: str, declared: Any, keywords: tuple[str, ...]) -> dict[str, torch.dtype]:
    if not isinstance(declared, Mapping) or any(
        name not in keywords or name == "closure" or dtype not in (torch.bool, torch.float32)
        for name, dtype in declared.items()
    ):
        raise TypeError(
            f"{class_name}.step_inputs must map keywords of the rule to torch.bool or torch.float32, not {declared!r}"
        )
    return dict(declared)


def _parse_state_kind(class_name: str, name: Any, declared: Any, keywords: tuple[str, ...]) -> StateSpec:
    declared = declared if isinstance(declared, StateKind) else StateKind(declared)
    kind, initial, switch, restarts_count, variance_of, shape, is_cumulative = declared
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_") or name in _RESERVED_STATE:
        raise ValueError(f"{class_name}.state_kinds cannot have the name {name!r}")
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(
            f"{class_name}.state_kinds[{name!r}] is {kind!r}; it must be one of {', '.join(map(repr, KINDS))}"
        )
    spec = StateSpec(
        name, KINDS[kind], initial, switch, restarts_count, variance_of, shape, is_cumulative, is_required=True
    )
    if shape is not None or kind == "matrix":
        _check_own_shape(f"{class_name}.state_kinds[{name!r}]", declared, keywords)
    if spec.granularity is Granularity.GLOBAL and (name in keywords or name in _RESERVED_GLOBAL_STATE):
        raise ValueError(f"{class_name}.state_kinds cannot have the name {name!r}, which a setting or a step uses")
    if not isinstance(spec.initial, str | Real):
        raise TypeError(
            f"{class_name}.state_kinds[{name!r}] must start from a number or a setting, not {spec.initial!r}"
        )
    return spec


def _check_own_shape(label: str, declared: StateKind, keywords: tuple[str, ...]) -> None:
    if declared.kind not in ("matrix", "signed", "positive") or declared.variance_of:
        raise ValueError(f'{label} has a shape, so its kind must be "matrix", "signed" or "positive", without a mean')
    names, shape = ("rows", "columns", *keywords), declared.shape
    if not (callable(shape) or (type(shape) is tuple and all(type(x) is int or x in names for x in shape))):
        raise ValueError(
            f"{label} has shape={shape!r}; expected a function, or a tuple of integers and of these names: "
            f"{', '.join(names)}"
        )


def _check_unambiguous_names(class_name: str, specs: dict[str, StateSpec]) -> None:
    used_keys = dict.fromkeys(NUMBERED_VALUES | NUMBERED_SCALES, "bitsandbytes' state")
    for name, keys in StateSchema(specs.values(), StateNaming()).keys_by_name.items():
        # Format versions 1 to 3 have an underscore in place of the dot.
        used_keys |= {key.replace(".", "_"): f"the quantized form of {name!r}" for key in keys - {name}}
    for name in used_keys.keys() & specs:
        raise ValueError(f"{class_name}.state_kinds cannot have the name {name!r}, which is a key of {used_keys[name]}")
