"""The traced part of a step that unscales, clips and skips. The host never reads its results."""

import math
from enum import Enum, auto
from functools import cache

import torch

from fused_optim.options.context import StepContext
from fused_optim.state.spec import STEP
from mta.ops.formulas import compute_clip_factor
from mta.tracing import Program, Proxy, TraceCache, Tracer, sum_over_all

GRAD_NORM, STEP_SKIPPED = "grad_norm", "step_skipped"
"""The names of a step's outputs."""
GRAD_SQUARES = "grad_squares"
"""The name of their sum over all gradients: an output if it is measured, and an argument if it is given."""


class NormMode(Enum):
    """How a program gets the norm of all gradients."""

    NONE = auto()
    MEASURED = auto()
    GIVEN = auto()
    """For a step that updates its parameters in several launches."""


def trace_grad_scaling(context: StepContext, norm_mode: NormMode) -> Proxy:
    """Sets the factors of `context` from the launch arguments, and returns the inverse of the loss scale."""
    tracer = context.tracer

    def get_argument(name: str, fallback: float) -> Proxy:
        return tracer.get_scalar_input(name, is_argument=True, fallback=fallback)

    loss_scale = get_argument("loss_scale", 1)
    factor = context.unscale_factor = get_argument("grad_scale", 1) / loss_scale
    is_skipped = get_argument("found_inf", 0) != 0
    if measures_norm := norm_mode is not NormMode.NONE:
        is_given = norm_mode is NormMode.GIVEN
        squares = get_argument(GRAD_SQUARES, 0) if is_given else sum_over_all(context.grad * context.grad)
        norm = squares.sqrt() * factor
        factor = factor * compute_clip_factor(norm, get_argument("max_grad_norm", math.inf))
        is_skipped = is_skipped | ~(norm <= torch.finfo(torch.float32).max)
        tracer.store_argument(GRAD_NORM, norm, always=True)
    tracer.store_argument(STEP_SKIPPED, is_skipped, always=True)
    tracer.skip_if(is_skipped)
    context.grad_factor, context.is_skipped, context.measures_norm = factor, is_skipped, measures_norm
    return 1 / loss_scale


@cache
def get_norm_program(measures_norm: bool) -> Program:
    """Returns a program that updates nothing. It writes only the outputs of `trace_grad_scaling`, and GRAD_SQUARES."""

    def trace_norm(tracer: Tracer, _: object) -> Program:
        context = StepContext(tracer, [STEP], is_tensorwise=False)
        trace_grad_scaling(context, NormMode.MEASURED if measures_norm else NormMode.NONE)
        if measures_norm:
            tracer.store_argument(
                GRAD_SQUARES, Proxy(tracer.add_global_sum((context.grad * context.grad).node), True), always=True
            )
        return tracer.build_program()

    return TraceCache[Program](trace_norm).get(None, {}, trace_norm)[0]  # type: ignore[arg-type,return-value]
