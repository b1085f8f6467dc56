"""The expected results of the jobs, from torch.optim's single-tensor loops and from the tests' references."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from perf.checks import TOLERANCE_8_BIT, Expected
from tests.support import reference


def expect_torch(name: str, **settings: Any) -> Expected:
    return Expected(partial(getattr(torch.optim, name), foreach=False, **settings))


def expect_reference(name: str, **settings: Any) -> Expected:
    return Expected(partial(getattr(reference, name), **settings))


def with_8_bit_tolerance(expected: Expected) -> Expected:
    return expected._replace(tolerance=TOLERANCE_8_BIT)


ADAMW = expect_torch("AdamW")


class AdamWClippedToFirstNorm(torch.optim.AdamW):
    """Percentile clipping during the first few steps, while the first gradient's norm still fills the history."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            grad: Tensor = group["params"][0].grad
            grad *= (group.setdefault("first_norm", grad.norm()) / grad.norm()).clamp_max(1)
        return super().step(closure)


def apply_one_step(expected: Expected, grad: Tensor, weight: Tensor, **state: Any) -> Tensor:
    """Returns the weight after one step from `state`. Neither `weight` nor `state` is modified."""
    weight = weight.clone()
    weight.grad = grad
    optimizer = expected.reference([{"params": [weight]}])
    optimizer.state[weight] = {key: value.clone() if torch.is_tensor(value) else value for key, value in state.items()}
    optimizer.step()
    return weight
