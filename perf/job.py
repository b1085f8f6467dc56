"""A benchmark job: one operation, with our implementation and those of the peers."""

import gc
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from perf.checks import Expected, check_steps
from perf.inputs import Input
from perf.peak_bandwidth import Traffic
from perf.timing import Candidate


class Stepper(Protocol):
    """An optimizer, or a wrapper around one."""

    def step(self) -> object: ...


Setup = Callable[[Input, str], Candidate]
"""Takes the input and the device. It raises WrongResultError if the candidate fails its check, and any other error if
the candidate cannot run on this machine."""
StepperFactory = Callable[[Any], Stepper]
OptimizerFactory = Callable[[Any], torch.optim.Optimizer]

STANDARD_INPUTS = ("gpt2", "lora", "tiny")


@dataclass(frozen=True)
class Job:
    name: str
    ours: Setup
    peers: dict[str, Setup] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)
    inputs: tuple[str, ...] = STANDARD_INPUTS
    is_applicable: Callable[[Input, str], bool] = lambda case, device: True
    """Whether the job exercises the feature in its name on this input and device."""


def _create_gradient_updater(case: Input, params: list[Tensor]) -> Callable[[], object]:
    if case.gradient_fraction == 1 and not case.new_gradients:
        return lambda: None
    grads, rng = [param.grad for param in params], random.Random(0)

    def update_gradients() -> None:
        for param, grad in zip(params, grads, strict=True):
            assert grad is not None
            has_gradient = rng.random() < case.gradient_fraction
            param.grad = None if not has_gradient else grad.clone() if case.new_gradients else grad

    return update_gradients


def create_checked_parameters(
    factory: StepperFactory, expected: Expected, case: Input, device: str, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """Returns the parameters on which a temporary optimizer from `factory` has passed `check_steps`."""
    params = case.create_parameters(device, dtype)
    check_steps(factory, expected, case, params)
    gc.collect()  # On the largest input, the state of a second optimizer does not fit in memory.
    return params


def create_step_setup(factory: StepperFactory, expected: Expected, dtype: torch.dtype = torch.float32) -> Setup:
    def setup(case: Input, device: str) -> Candidate:
        params = create_checked_parameters(factory, expected, case, device, dtype)
        optimizer = factory(case.create_groups(params))
        optimizer.step()
        return Candidate(optimizer.step, _create_gradient_updater(case, params))

    return setup
