"""A step that also updates an exponential moving average (EMA) of the weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import fused_optim as fo
from perf.checks import check_close, to_fp64
from perf.formulas import ADAMW
from perf.inputs import Input
from perf.job import Job, Setup, create_step_setup
from perf.peak_bandwidth import Traffic
from perf.peers import TorchRecipe
from perf.timing import Candidate

_DECAY = 0.9


class OurEmaStep:
    def __init__(self, groups: Any) -> None:
        self.params = [param for group in groups for param in group["params"]]
        self.optimizer = fo.FusedAdamW(groups, max_grad_norm=1.0, ema_decay=_DECAY)
        self.step = self.optimizer.step

    def get_master_and_ema(self, index: int) -> tuple[Tensor, Tensor]:
        param = [self.params[index]]
        return self.optimizer.fp32_weights(param)[0], self.optimizer.ema_weights(param)[0]


class TorchEmaStep(TorchRecipe):
    """Runs the op of torch's AveragedModel on the masters."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, scales_loss=False)
        self.averages = [master.detach().clone() for master in self.masters]

    @torch.no_grad()
    def step(self) -> None:
        super().step()
        torch._foreach_lerp_(self.averages, self.masters, 1 - _DECAY)

    def get_master_and_ema(self, index: int) -> tuple[Tensor, Tensor]:
        return self.masters[index], self.averages[index]


def create_ema_setup(factory: Callable[[Any], OurEmaStep | TorchEmaStep]) -> Setup:
    """Checks the EMA against the candidate's own masters, before `create_step_setup` checks the weights."""

    def check_average(case: Input, device: str) -> None:
        params = case.create_parameters(device, torch.bfloat16)
        recipe = factory([group | {"lr": 0.1} for group in case.create_groups(params)])
        before = {index: to_fp64(params[index]) for index in case.sample_indices}
        expected_averages = {index: weight.clone() for index, weight in before.items()}
        for _ in range(3):
            recipe.step()
            for index, average in expected_averages.items():
                average.lerp_(to_fp64(recipe.get_master_and_ema(index)[0]), 1 - _DECAY)
        for index, average in expected_averages.items():
            actual = recipe.get_master_and_ema(index)[1]
            check_close(f"the average of tensor {index}", actual, average, before[index])

    def setup(case: Input, device: str) -> Candidate:
        check_average(case, device)
        return create_step_setup(factory, ADAMW._replace(max_grad_norm=1.0), torch.bfloat16)(case, device)

    return setup


def create_ema_jobs() -> Iterator[Job]:
    peers = {"torch recipe": create_ema_setup(TorchEmaStep)}
    yield Job("bf16 master clip AdamW EMA", create_ema_setup(OurEmaStep), peers, Traffic(34, read=2))
