"""What the optimizer ops share: validating their scalar arguments, and storing the results of a rule."""

from typing import Any

from mta.runtime.launch import Arguments
from mta.runtime.operands import Number
from mta.tracing import get_current_tracer


def check_step(step: Any, minimum: int = 1) -> Any:
    """Returns `step`. Raises if it is a Python number that is not an integer of at least `minimum`."""
    if isinstance(step, int | float) and not (minimum <= step < 2**53 and step == int(step)):
        raise ValueError(f"step must be an integer in [{minimum:d}, 2**53), not {step}")
    return step


def pack_betas(beta1: Number, beta2: Number) -> Arguments:
    """Returns both as launch arguments. Raises for a Python number outside [0, 1)."""
    for name, beta in (("beta1", beta1), ("beta2", beta2)):
        if isinstance(beta, int | float) and not 0 <= beta < 1:
            raise ValueError(f"{name} must be in [0, 1), not {beta}")
    return {"beta1": beta1, "beta2": beta2}


def pack_adam_arguments(
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, weight_decay: Number, inv_scale: Number,
    div_scale: Number = 1.0,
) -> Arguments:  # fmt: skip
    """Returns the launch arguments of Adam, LAMB and NovoGrad."""
    scales = {"inv_scale": inv_scale, "div_scale": div_scale}
    return {"lr": lr, "eps": eps, "step": step, "weight_decay": weight_decay, **scales, **pack_betas(beta1, beta2)}


def is_decoupled(mode: int) -> bool:
    """Validates apex's `mode`, and returns whether it selects decoupled weight decay."""
    if mode not in (0, 1):
        raise ValueError(f"mode must be 0 (decay is added to the gradient) or 1 (decoupled decay), not {mode!r}")
    return bool(mode)


def finish_update(param: Any, new_param: Any, moments: dict[str, Any], state: Any) -> None:
    """Copies `new_param` and the moments in `state` into the kernel's operands, and marks the trace as an update."""
    param.copy_(new_param)
    for name, moment in moments.items():
        moment.copy_(getattr(state, name))
    get_current_tracer().mark_as_update(len(moments))
    get_current_tracer().round_stochastically(state.step)
