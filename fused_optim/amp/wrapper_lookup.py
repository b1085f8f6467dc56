"""Finds the wrapper that torch's GradScaler was given, and tells Accelerate's wrapper of a skipped step."""

import inspect
from typing import Any

import torch
from torch import Tensor


def find_scaler_argument() -> Any:
    """Returns the argument of a running `GradScaler.step`. Only the call stack leads back to a wrapper."""
    frame, scaler_file = inspect.currentframe(), torch.amp.GradScaler.step.__code__.co_filename
    while frame is not None and frame.f_code.co_filename != scaler_file:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("optimizer")


def report_skip_to_accelerate(optimizer: Any, found_inf: Tensor) -> None:
    """Tells Accelerate that the step is skipped, if it is.

    Accelerate patches in a `step` that notes each call, and takes such a call for proof that there was no overflow.
    """
    if getattr(optimizer.step, "__name__", "") == "patched_step" and found_inf.item():
        for value in inspect.getclosurevars(optimizer.step).nonlocals.values():
            if hasattr(value, "_accelerate_step_called"):
                value._accelerate_step_called = False
