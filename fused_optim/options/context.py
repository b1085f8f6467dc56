"""The values of one step while it is traced, which the hooks of an option read and replace."""

from collections.abc import Sequence
from typing import Any

from fused_optim.state.spec import StateSpec
from mta.tracing import Granularity, Proxy, Tracer, broadcast_to

_GRADIENT_OPERAND, _WEIGHT_OPERAND, _FIRST_STATE_OPERAND = range(3)


class StepContext:
    """Each comment names the first hook in which the attributes below it exist. A hook may assign to them."""

    # For `before_rule`:
    grad: Proxy
    """The rule gets `grad * grad_factor`."""
    input_grad: Proxy
    """`grad` as it is in memory, before any hook."""
    param: Proxy
    step: Proxy
    """The count, including this step."""
    measures_norm: bool
    """Whether the step computes the norm of all gradients."""
    grad_factor: Proxy
    """One number per tensor, which unscales and clips."""
    unscale_factor: Proxy
    """The part of `grad_factor` that undoes scaling, without clipping."""
    is_skipped: Proxy
    mask: Proxy | None = None
    """If set, it is false where the gradient is zero, and those elements stay unchanged."""
    # For `after_rule`:
    scaled_grad: Proxy
    lr: Proxy
    update: Proxy
    """The weight moves by `-lr * update`, or by `-update` if `includes_lr`."""
    includes_lr: bool
    decay_target: Proxy
    """What decoupled weight decay shrinks: the weight, unless a hook has masked it."""
    decay_mode: str
    """ "decoupled", "coupled", or "rule" if the rule applies `weight_decay` itself."""
    rule_state: list[StateSpec]
    """The state that the rule uses under these settings."""
    couples_tensors: bool
    """Whether the rule has sums or state across all tensors."""
    # For `after_update`:
    new_weight: Proxy

    needs_whole_layers = False
    """Set it if the result would be wrong on a flat buffer that holds several layers, or part of one."""
    has_unmasked_store = False
    """Whether some state changes outside `mask`. Otherwise a kernel need not read a tile that is masked entirely."""

    def __init__(self, tracer: Tracer, specs: Sequence[StateSpec], is_tensorwise: bool) -> None:
        self.tracer, self.specs, self._is_tensorwise = tracer, specs, is_tensorwise
        self.grad, self.param = tracer.get_operand(_GRADIENT_OPERAND), tracer.get_operand(_WEIGHT_OPERAND)
        self.input_grad = self.grad
        self.step = tracer.mark_integer(self.load_state("step") + 1)

    def get_setting(self, name: str) -> Proxy:
        """Returns a number of the parameter's group. A new value does not trace again."""
        return self.tracer.get_scalar_input(name, is_argument=False)

    @property
    def operand_count(self) -> int:
        """The number of arrays among the gradient, the weight and the state."""
        return _FIRST_STATE_OPERAND + sum(not spec.granularity.is_scalar for spec in self.specs)

    def has_idle_elements(self, spec: StateSpec) -> bool:
        """Whether elements of that state may stay unchanged for many steps."""
        return self.mask is not None or spec.is_cumulative

    def get_state_index(self, name: str) -> int:
        """Returns the index of a state among the parameter's scalars or among its operands."""
        scalars = [spec.name for spec in self.specs if spec.granularity is Granularity.TENSOR]
        arrays = [spec.name for spec in self.specs if not spec.granularity.is_scalar]
        return scalars.index(name) if name in scalars else _FIRST_STATE_OPERAND + arrays.index(name)

    def _get_spec(self, name: str) -> StateSpec:
        return next(spec for spec in self.specs if spec.name == name)

    def load_state(self, name: str) -> Proxy:
        """Returns a state's value from before the step."""
        granularity = self._get_spec(name).granularity
        if granularity is Granularity.GLOBAL:
            return Proxy(self.tracer.get_scalar_input(name, is_argument=True).node, True, granularity)
        index = self.get_state_index(name)
        return (
            self.tracer.get_state_scalar(index)
            if granularity.is_scalar
            else self.tracer.get_operand(index, granularity)
        )

    def store_state(self, name: str, value: Any, is_masked: bool = True) -> None:
        """Writes a parameter's state, unless the step is skipped. With `is_masked`, a moment follows `mask`."""
        spec, old = self._get_spec(name), self.load_state(name)
        value = broadcast_to(value, spec.granularity)
        if spec.is_moment and is_masked:
            value = self.apply_mask(value, old)
        self.has_unmasked_store |= not is_masked
        self.tracer.store(old.node, value)
        if self._is_tensorwise and spec.kind.sign:  # Its one scale depends on all of its new values.
            self.tracer.store_absmax(self.get_state_index(name), value, is_power_of_two=self.has_idle_elements(spec))

    def apply_mask(self, new: Proxy, old: Any) -> Proxy:
        """Returns `new` where `mask` is true, and `old` elsewhere."""
        return new if self.mask is None else new.where(self.mask, old)
