"""Compares a candidate's result with plain torch in fp64, before the candidate is timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.inputs import Input, get_gradients

# The allowed error, as a fraction of the expected change. A no-op has an error of 1.
FP32_TOLERANCE, TOLERANCE_16_BIT, TOLERANCE_8_BIT, TOLERANCE_4_BIT = 1e-3, 0.03, 0.08, 0.15
# With 4-bit state our error is 8% and torchao's is 13%. AdamW without its first moment has 28%.
TORCHAO_4_BIT_TOLERANCE = 0.2
# On a CPU, torch's own fp32 norm of GPT-2's embedding has an error of several tenths of a percent.
NORM_TOLERANCE = 0.01

# At this learning rate, an update is far larger than the rounding error of a 16-bit weight.
_CHECK_LR = 0.1
# Gradients of constant scale would hide errors in the momentum and the clipping.
_CHECK_GRADIENT_SCALES = (1e-2, 4e-2, 3e-3)


class WrongResultError(Exception):
    pass


class Expected(NamedTuple):
    """The reference for an optimizer's step."""

    reference: Callable[[list[dict[str, Any]]], Any]
    """Creates the reference optimizer. Each group holds one tensor, and that tensor's "index" in the input."""
    tolerance: float = FP32_TOLERANCE
    """Covers the state format. `check_close` covers the rounding of 16-bit weights."""
    max_grad_norm: float | None = None


def to_fp64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64, copy=True)


def compute_fp64_norm(tensors: list[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in tensors]).norm()


def check_close(
    label: str, actual: Tensor, expected: Tensor, before: Tensor | float = 0, tolerance: float = FP32_TOLERANCE
) -> None:
    """Uses the L1 norm instead of the L2 norm, because rounding may flip a few of Lion's signs."""
    tolerance = max(tolerance, TOLERANCE_16_BIT if actual.itemsize == 2 else 0)
    error = float((to_fp64(actual) - expected).abs().sum() / (expected - before).abs().sum())
    if not error <= tolerance:
        raise WrongResultError(f"{label} is off by {error:.2%}; the tolerance is {tolerance:.1%}")


def check_steps(factory: Callable[[Any], Any], expected: Expected, case: Input, params: list[Tensor]) -> None:
    """Steps all of `params` three times with new gradients, and compares a sample of them with the reference."""
    optimizer = factory([group | {"lr": _CHECK_LR} for group in case.create_groups(params)])
    before = {index: to_fp64(params[index]) for index in case.sample_indices}
    reference_params = {index: weight.clone() for index, weight in before.items()}
    groups = [{"params": [param], "lr": _CHECK_LR, "index": index} for index, param in reference_params.items()]
    reference = expected.reference(groups)
    grads = get_gradients(params)
    for scale in _CHECK_GRADIENT_SCALES:
        case.randomize(grads, scale)
        clip = (expected.max_grad_norm / compute_fp64_norm(grads)).clamp_max(1) if expected.max_grad_norm else 1
        for index, reference_param in reference_params.items():
            reference_param.grad = clip * to_fp64(grads[index])
        reference.step()
        optimizer.step()
    for index, reference_param in reference_params.items():
        check_close(f"the update of tensor {index}", params[index], reference_param, before[index], expected.tolerance)
    case.randomize(grads, case.gradient_scale)
