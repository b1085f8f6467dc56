"""Binds the arguments of an optimizer's constructor to its rule's keywords and to the options."""

import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from fused_optim.groups import Settings
from fused_optim.options.registry import GROUP_DEFAULTS, IGNORED_OPTIONS, OPTIMIZER_DEFAULTS, OPTIONS
from fused_optim.options.schema import OptionSchema
from fused_optim.rule import Rule
from mta.tracing import is_internal

_COMMON_DEFAULTS = {"lr": 1e-3, "weight_decay": 0.0, "maximize": False}
_OPTIMIZER_SCHEMA = OptionSchema((spec for spec in OPTIONS if spec.scope == "optimizer"), (), {})


def make_signature(function: Callable[..., Any], step_inputs: Iterable[str] = ()) -> inspect.Signature:
    """For a class without a constructor: `params`, the rule's keywords, and the common hyperparameters."""
    keywords = [each for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY]
    missing = {name: value for name, value in _COMMON_DEFAULTS.items() if name not in {each.name for each in keywords}}
    keywords += [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in missing.items()]
    keywords = [each for each in keywords if each.name not in ("params", "options", *step_inputs)]
    return inspect.Signature(
        [Parameter("params", Parameter.POSITIONAL_OR_KEYWORD), *keywords, Parameter("options", Parameter.VAR_KEYWORD)]
    )


def select_arguments(arguments: Settings, *excluded: str) -> Settings:
    """Returns a constructor's named arguments, given its `locals()` from before it has assigned any variable."""
    excluded += ("self", "params", "options", "__class__")
    return {name: value for name, value in arguments.items() if name not in excluded}


def bind_arguments(cls: Any, rule: Rule, args: tuple[Any, ...], options: Settings) -> tuple[Settings, Settings]:
    """Returns the normalized defaults of the groups, and the options of the whole optimizer."""
    if len(args) == 1 and isinstance(args[0], dict):
        hyperparameters = _get_added_settings(cls, rule, args[0], options) | args[0]
        options = {name: value for name, value in options.items() if name in args[0] or name not in hyperparameters}
    else:
        hyperparameters = _bind_hyperparameters(cls, rule, args, options)
        options = {name: value for name, value in options.items() if name not in hyperparameters}
    for name, spec in rule.state_specs.items():
        if isinstance(spec.initial, str) and spec.initial not in hyperparameters | rule.defaults:
            raise ValueError(f"{cls.__name__}.state_kinds[{name!r}] starts from the unknown setting {spec.initial!r}")
    if options.pop("differentiable", False):
        raise ValueError("differentiable=True is not supported: autograd cannot differentiate a fused step")
    if unknown := options.keys() - {*GROUP_DEFAULTS, *OPTIMIZER_DEFAULTS, *IGNORED_OPTIONS}:
        raise TypeError(f"{cls.__name__} got unexpected keyword arguments: {', '.join(sorted(unknown))}")
    group_options = {name: options.get(name, default) for name, default in GROUP_DEFAULTS.items()}
    optimizer_options = {name: options.get(name, default) for name, default in OPTIMIZER_DEFAULTS.items()}
    _OPTIMIZER_SCHEMA.check(optimizer_options := _OPTIMIZER_SCHEMA.normalize(optimizer_options), overshoot=0)
    return rule.option_schema.normalize(group_options | hyperparameters), optimizer_options


def _get_added_settings(cls: Any, rule: Rule, given: Settings, options: Settings) -> Settings:
    """Returns the settings of a user's rule that are not in `given`, the dict of a constructor that it may inherit."""
    if is_internal(rule.function):  # Adapters share these rules, and expose only some of their keywords.
        return {}
    settings = {"decoupled_weight_decay": cls.decouples_weight_decay} | rule.defaults
    settings |= {name: value for name, value in options.items() if name in settings or name in rule.keywords}
    return {name: value for name, value in settings.items() if name not in given}


def _bind_hyperparameters(cls: Any, rule: Rule, args: tuple[Any, ...], options: Settings) -> Settings:
    if len(args) > len(rule.keywords):
        raise TypeError(f"{cls.__name__} takes {len(rule.keywords)} settings by position, but got {len(args)}")
    positional = dict(zip(rule.keywords, args, strict=False))
    if repeated := positional.keys() & options.keys():
        raise TypeError(f"{cls.__name__} got {min(repeated)!r} both by position and by name")
    settings = _COMMON_DEFAULTS | {"decoupled_weight_decay": cls.decouples_weight_decay} | rule.defaults | positional
    settings |= {name: value for name, value in options.items() if name in settings or name in rule.keywords}
    if missing := [name for name in rule.keywords if name not in settings]:
        raise TypeError(f"{cls.__name__} needs a value for {', '.join(missing)}")
    return settings
