"""Traces a whole step: gradient scaling, the enabled options, the rule, weight decay and the stores."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from fused_optim.groups import Settings
from fused_optim.matrix.program import MatrixProgram, split_rule
from fused_optim.options.context import StepContext
from fused_optim.rule import AtRate, Rule
from fused_optim.state.spec import StateSpec
from fused_optim.step.grad_scaling import NormMode, trace_grad_scaling
from fused_optim.step.rule_state import RuleState, get_accessed_values
from mta.caching import cache_once
from mta.ops.formulas import add_l2_decay, apply_update
from mta.scheduling import build_schedule
from mta.tracing import (
    NEXT_VALUE_PREFIX,
    Granularity,
    Program,
    Proxy,
    RuleError,
    TraceCache,
    TraceFailure,
    Tracer,
    broadcast_to,
    depends_on,
    flatten_settings,
    get_value_kind,
    has_tensor_reduction,
    make_rule_error,
)

# An fp32 count would stop at 2^24, and the rounding noise with it. So it cycles through its last 2^20 values.
_LAST_STEP, _CYCLE_LENGTH = 2**24, 2**20


@dataclass(frozen=True, eq=False)
class StepProgram:
    """The step of parameters that have the same settings, and the same variant of the rule. It is interned."""

    program: Program
    specs: tuple[StateSpec, ...]
    """The state of each parameter that it uses."""
    outputs: tuple[str, ...]
    """The per-parameter values that it reports."""
    reads_step: bool
    needs_whole_layers: bool
    """Whether it would be wrong on a flat buffer that holds several layers, or part of one."""
    needs_shapes: bool
    """Whether it would be wrong on flat shards of a layer, even if their sums were all-reduced."""
    has_global_sums: bool
    """Whether the rule itself calls `sum_over_all`."""
    has_global_state: bool
    input_count: int
    """The number of step inputs, which are its last operands."""
    matrix_program: MatrixProgram | None


StepVariants = tuple[StepProgram | TraceFailure, ...]

_intern_step_program = cache_once(StepProgram)


class _SpecializationKey(NamedTuple):
    """All that selects a program, except for the numbers that the rule branches on."""

    keyword_kinds: tuple[Any, ...]
    enabled_options: tuple[str, ...]
    norm_mode: NormMode
    decouples_decay: bool
    has_tensorwise_moment: bool


class _RuleResult(NamedTuple):
    direction: Proxy | None
    """None if the rule has changed `param` in place."""
    param: Proxy
    state: dict[str, Proxy]
    lr: Proxy

    @property
    def values(self) -> list[Proxy]:
        return [self.param if self.direction is None else self.direction, *self.state.values(), self.lr]


def get_step_programs(rule: Rule, settings: Settings, norm_mode: NormMode) -> StepVariants:
    """Returns the program of each variant. `settings` are normalized and complete, but may lack lr."""
    formats = settings["state_format"]
    formats = formats if isinstance(formats, tuple | list) else [formats]
    key = _SpecializationKey(
        tuple(float if name == "lr" else get_value_kind(settings[name]) for name in rule.keywords),
        tuple(spec.name for spec in rule.option_schema.traced if spec.is_enabled(settings[spec.name])),
        norm_mode,
        bool(settings["decoupled_weight_decay"]),
        not settings["block_wise"] and any(name not in ("fp32", "bf16") for name in formats),
    )
    numbers = flatten_settings(settings)
    numbers.pop("lr", None)  # It changes at every step, so no guard may depend on it.
    return get_trace_cache(rule).get(key, numbers, partial(_trace_step, rule))


@cache_once
def get_trace_cache(rule: Rule) -> TraceCache[StepProgram]:
    """All optimizers of a class share it."""
    return TraceCache(rule.function)


def _trace_step(rule: Rule, tracer: Tracer, key: _SpecializationKey) -> StepProgram:
    options = [spec for spec in rule.option_schema.traced if spec.name in key.enabled_options]
    context = StepContext(tracer, list(rule.state_schema.specs.values()), key.has_tensorwise_moment)
    grad, param, decay = context.grad, context.param, context.get_setting("weight_decay")
    keywords = {
        name: tracer.wrap_input(name, kind, is_argument=False)
        for name, kind in zip(rule.keywords, key.keyword_kinds, strict=True)
    }
    run_rule = partial(_run_rule, rule, context, keywords)

    # A dry run shows which state the rule uses under these settings, and whether it applies weight decay itself.
    with tracer.dry_run():
        dry_result = run_rule(grad)
    rule_applies_decay = depends_on(dry_result.values, decay)
    # A rule may deliberately decay only matrices.
    for ndim in tracer.get_other_ndims() if "weight_decay" in keywords else ():
        with suppress(RuleError), tracer.dry_run(ndim):  # That variant reports its own error.
            rule_applies_decay = rule_applies_decay or depends_on(run_rule(grad).values, decay)
    context.decay_mode = "rule" if rule_applies_decay else "decoupled" if key.decouples_decay else "coupled"
    context.rule_state = [rule.state_specs[name] for name in dry_result.state]
    used_names = {"step", *dry_result.state, *(spec.name for option in options for spec in option.state)}
    context.specs = [spec for spec in context.specs if spec.name in used_names]

    inverse_scale = trace_grad_scaling(context, key.norm_mode)
    _run_hooks([option.before_rule for option in options], context)
    scaled_grad = context.grad * (context.grad_factor * (1 - 2 * context.get_setting("maximize")))
    context.scaled_grad = add_l2_decay(scaled_grad, param, decay) if context.decay_mode == "coupled" else scaled_grad
    sum_count = tracer.global_sum_count
    result = run_rule(context.scaled_grad)
    has_global_sums = tracer.global_sum_count > sum_count
    has_global_state = any(spec.name in result.state for spec in rule.global_state)

    shaped_specs = [spec for spec in context.rule_state if spec.shape is not None]
    context.couples_tensors = has_global_sums or has_global_state
    try:
        matrix_program = _split_off_matrix_functions(context, result, shaped_specs)
    except RuleError as error:
        raise make_rule_error(str(error), rule.function) from None

    context.update = update = param - result.param if result.direction is None else result.direction
    context.lr, context.includes_lr, context.decay_target = result.lr, result.direction is None, param
    _run_hooks([option.after_rule for option in options], context)
    context.new_weight = context.apply_mask(_compute_weight(context, result, context.update is update), param)
    tracer.store(param.node, context.new_weight)
    _run_hooks([option.after_update for option in options], context)
    for name, value in result.state.items():
        _store_rule_state(rule, context, rule.state_specs[name], value)
    context.store_state("step", context.step.where(context.step < _LAST_STEP, _LAST_STEP - _CYCLE_LENGTH))
    has_input_mask = torch.bool in rule.step_inputs.values()
    idle_operands = tuple(
        context.get_state_index(spec.name)
        for spec in context.specs
        if spec.is_moment and (has_input_mask or context.has_idle_elements(spec))
    )
    skips_zero_tiles = context.mask is not None and not context.has_unmasked_store
    tracer.round_stochastically(context.step)
    tracer.mark_as_update(
        sum(bool(spec.kind.sign) for spec in context.specs), inverse_scale, skips_zero_tiles, idle_operands
    )

    program = tracer.build_program()
    try:
        build_schedule((program,))
    except RuleError as error:
        raise make_rule_error(str(error), rule.function) from None
    counts_tensors = any(total.op == "realize" for total in program.global_sums)
    needs_shapes = tracer.has_queried_dim or program.needs_matrix_shape or counts_tensors
    return _intern_step_program(
        program,
        (*(spec for spec in context.specs if spec.granularity is not Granularity.GLOBAL), *shaped_specs),
        tuple(name for option in options for name in option.outputs),
        depends_on(dry_result.values, context.step),
        needs_shapes or context.needs_whole_layers or has_tensor_reduction(result.values),
        needs_shapes,
        has_global_sums,
        has_global_state,
        len(rule.step_inputs),
        matrix_program,
    )


def _split_off_matrix_functions(
    context: StepContext, result: _RuleResult, shaped_specs: list[StateSpec]
) -> MatrixProgram | None:
    """Leaves in `result` only what the step's kernels compute."""
    stores = {spec.name: broadcast_to(result.state.pop(spec.name), spec.granularity).node for spec in shaped_specs}
    proxies = [*result.values, result.param]
    nodes = [proxy.node for proxy in proxies]
    if not (program := split_rule(nodes, stores, context.is_skipped.node)):
        return None
    for proxy, node in zip(proxies, nodes, strict=True):
        proxy.node = program.lower(node)
    context.tracer.set_extern_calls(program.extern_calls)
    return program


def _run_hooks(hooks: list[Any], context: StepContext) -> None:
    for hook in filter(None, hooks):
        hook(context)
        assert context.grad_factor.node.granularity.is_scalar, f"{hook.__name__} must change `grad` instead"


def _run_rule(rule: Rule, context: StepContext, keywords: Settings, grad: Proxy) -> _RuleResult:
    tracer, param = context.tracer, context.param.clone()
    state = RuleState(rule.state_specs, context.step, context.load_state)
    inputs = {
        name: tracer.get_step_input(index, dtype)
        for index, (name, dtype) in enumerate(rule.step_inputs.items(), context.operand_count)
    }
    returned = tracer.trace_function(rule.function, grad.clone(), param, state, **keywords, **inputs)
    make_error = partial(make_rule_error, function=rule.function, line=tracer.return_line)
    direction, lr = returned if isinstance(returned, AtRate) else (returned, context.get_setting("lr"))
    try:
        lr = broadcast_to(lr, Granularity.TENSOR)
    except RuleError as error:
        raise make_error(f"the rate of AtRate: {error}") from None
    if (param.node is not context.param.node) == (direction is not None):
        raise make_error("a rule must either return the direction of its step, or change param in place")
    if direction is not None and not (
        isinstance(direction, Proxy) and direction.node.granularity is Granularity.ELEMENT
    ):
        raise make_error(f"wrong shape: a rule must return a value per element, not {direction!r}")
    return _RuleResult(None if direction is None else direction.float(), param, get_accessed_values(state), lr)


def _compute_weight(context: StepContext, result: _RuleResult, is_rule_update: bool) -> Proxy:
    """`is_rule_update` says that no option has changed `context.update`."""
    param, update, lr, target = context.param, context.update, context.lr, context.decay_target
    decay = context.get_setting("weight_decay") if context.decay_mode == "decoupled" else None
    if context.includes_lr:  # Such a rule may move the weight even when lr is 0.
        weight = result.param if is_rule_update else param - update
        return weight if decay is None else weight - lr * decay * target
    if decay is not None and target is not param:
        return apply_update(param, update + decay * target, lr)
    return apply_update(param, update, lr, decay)


def _store_rule_state(rule: Rule, context: StepContext, spec: StateSpec, value: Proxy) -> None:
    try:
        value = broadcast_to(value, spec.granularity)  # An alias may have changed it in place since its assignment.
    except RuleError as error:
        raise make_rule_error(f"state.{spec.name} has the {error}", rule.function) from None
    if spec.granularity is Granularity.GLOBAL:
        context.tracer.store_argument(NEXT_VALUE_PREFIX + spec.name, value)
    elif value.node is not context.load_state(spec.name).node or spec.kind.sign:
        context.store_state(spec.name, value)
