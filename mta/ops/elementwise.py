"""Scaling and adding tensor lists, and updating the loss scale."""

import torch
from torch import Tensor

from mta.kernel import Kernel
from mta.runtime.operands import Flag, Number, TensorLists
from mta.tracing import NEXT_VALUE_PREFIX, Proxy, get_current_tracer, report_nonfinite
from mta.tracing.elementwise import FLOAT32_MAX


@Kernel
def _scale(source: Proxy, target: Proxy, *, scale: Proxy) -> None:
    report_nonfinite(source)
    target.copy_(source * scale)


def multi_tensor_scale(chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, scale: Number) -> None:
    """[in, out]: out = in * scale. Sets the buffer if an input is not finite."""
    _scale.specialize().launch(overflow_buf, tensor_lists, {"scale": scale})


# Every scalar argument of an op may be a device tensor, which is read without synchronization.
multi_tensor_scale_tensor = multi_tensor_scale


@Kernel
def _axpby(x: Proxy, y: Proxy, out: Proxy, *, a: Proxy, b: Proxy, checks_x: bool, checks_y: bool) -> None:
    if checks_x:
        report_nonfinite(x)
    if checks_y:
        report_nonfinite(y)
    out.copy_(a * x + b * y)


def multi_tensor_axpby(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, a: Number, b: Number, arg_to_check: int
) -> None:
    """[x, y, out]: out = a * x + b * y. Sets the buffer if x (0), y (1) or either (-1) is not finite."""
    specialization = _axpby.specialize(checks_x=arg_to_check in (0, -1), checks_y=arg_to_check in (1, -1))
    specialization.launch(overflow_buf, tensor_lists, {"a": a, "b": b})


@Kernel
def _update_loss_scale(
    _: Proxy, *, current_scale: Proxy, growth_tracker: Proxy, hysteresis_tracker: Proxy, found_inf: Proxy,
    growth_factor: Proxy, backoff_factor: Proxy, growth_interval: Proxy, hysteresis: Proxy,
) -> None:  # fmt: skip
    """The scale backs off after `hysteresis` consecutive overflows."""
    has_overflowed, can_grow = found_inf != 0, growth_tracker + 1 >= growth_interval
    reduced = (current_scale * backoff_factor).where(hysteresis_tracker <= 1, current_scale)
    grown = current_scale * growth_factor
    new_values = {
        "current_scale": reduced.where(has_overflowed, grown.where(can_grow & (grown <= FLOAT32_MAX), current_scale)),
        "growth_tracker": (growth_tracker + 1).where(~(has_overflowed | can_grow), 0),
        "hysteresis_tracker": (hysteresis_tracker - 1).where(has_overflowed, hysteresis),
    }
    for name, value in new_values.items():
        get_current_tracer().store_argument(NEXT_VALUE_PREFIX + name, value)


def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Updates a loss scale in place, and returns it. This op is called directly, not through the applier."""
    state = {"current_scale": current_scale, "growth_tracker": growth_tracker, "hysteresis_tracker": hysteresis_tracker}
    for (name, tensor), dtype in zip(state.items(), (torch.float32, torch.int32, torch.int32), strict=True):
        if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.numel() != 1:
            raise ValueError(f"{name} must be a one-element {dtype} tensor, not {tensor!r}")
    arguments = {
        **state,
        **{NEXT_VALUE_PREFIX + name: tensor for name, tensor in state.items()},
        "found_inf": found_inf,
        "growth_factor": growth_factor,
        "backoff_factor": backoff_factor,
        "growth_interval": growth_interval,
        "hysteresis": hysteresis,
    }
    # The tensor list only selects the device.
    _update_loss_scale.specialize().launch(None, [[current_scale]], arguments)
    return current_scale
