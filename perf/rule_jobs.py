"""A custom rule, ADOPT, against foreach and torch.compile. Run as a module, it times one first step."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim import FusedOptimizer
from perf.checks import WrongResultError, check_steps
from perf.formulas import expect_reference
from perf.inputs import INPUTS, Input, get_gradients
from perf.job import Job, StepperFactory, create_step_setup
from perf.peak_bandwidth import Traffic
from perf.timing import Candidate

EXPECTED = expect_reference("Adopt")
_BETAS, _EPS, _CLIP_EXP = (0.9, 0.9999), 1e-6, 0.333
_WRONG_RESULT_EXIT_CODE = 3


class Adopt(FusedOptimizer):
    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, betas: Any = _BETAS, eps: Any = _EPS, clip_exp: Any = _CLIP_EXP
    ) -> Any:
        limit = (state.step - 1) ** clip_exp
        normalized = (grad / state.exp_avg_sq.sqrt().clamp(min=eps)).clamp(-limit, limit)
        state.exp_avg.lerp_(normalized, 1 - betas[0])
        state.exp_avg_sq.lerp_(grad * grad, torch.where(state.step == 1, 1.0, 1 - betas[1]))
        return state.exp_avg


class _State(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


def _step_with_loop(
    params: list[Tensor], grads: list[Tensor], m: list[Tensor], v: list[Tensor], step: Any, lr: Any
) -> None:
    for param, grad, exp_avg, exp_avg_sq in zip(params, grads, m, v, strict=True):
        param -= lr * Adopt.rule(grad, param, _State(exp_avg, exp_avg_sq, step))


def _step_with_foreach(
    params: list[Tensor], grads: list[Tensor], m: list[Tensor], v: list[Tensor], step: Any, lr: Any
) -> None:
    if step == 1:
        torch._foreach_addcmul_(v, grads, grads)
        return
    limit, scaled = (step - 1) ** _CLIP_EXP, torch._foreach_sqrt(v)
    torch._foreach_clamp_min_(scaled, _EPS)
    scaled = torch._foreach_div(grads, scaled)
    torch._foreach_clamp_min_(scaled, -limit)
    torch._foreach_clamp_max_(scaled, limit)
    torch._foreach_lerp_(m, scaled, 1 - _BETAS[0])
    torch._foreach_add_(params, m, alpha=-lr)
    torch._foreach_mul_(v, _BETAS[1])
    torch._foreach_addcmul_(v, grads, grads, value=1 - _BETAS[1])


class _TorchAdopt:
    """Holds the state of one group for a step function that takes tensor lists."""

    def __init__(self, function: Callable[..., None], is_compiled: bool, groups: Any) -> None:
        (group,) = groups
        self._params = group["params"]
        self._function = torch.compile(function, fullgraph=True) if is_compiled else function
        self._moments = [[torch.zeros_like(param) for param in self._params] for _ in range(2)]
        # torch.compile would recompile for each new value of a Python number.
        make_scalar: Any = partial(torch.tensor, device=self._params[0].device) if is_compiled else float
        self._step, self._lr = make_scalar(0.0), make_scalar(group.get("lr", 1e-3))

    @torch.no_grad()
    def step(self) -> None:
        self._step += 1
        self._function(self._params, get_gradients(self._params), *self._moments, self._step, self._lr)


IMPLEMENTATIONS: dict[str, StepperFactory] = {
    "ours": Adopt,
    "torch foreach": partial(_TorchAdopt, _step_with_foreach, False),
    "torch compiled": partial(_TorchAdopt, _step_with_loop, True),
}


def _time_first_step(name: str, case: Input, device: str) -> float:
    params = case.create_parameters(device)
    synchronize = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    torch.optim.SGD(params)  # The first optimizer of any class imports torch._dynamo, which is not timed.
    synchronize()
    start = time.perf_counter()
    IMPLEMENTATIONS[name](case.create_groups(params)).step()
    synchronize()
    seconds = time.perf_counter() - start
    check_steps(IMPLEMENTATIONS[name], EXPECTED, case, params)
    return seconds


def _set_up_first_step(name: str, case: Input, device: str) -> Candidate:
    input_name = next(key for key, each in INPUTS.items() if each is case)
    command = [sys.executable, "-m", __name__, name, input_name, device, str(torch.get_num_threads())]
    with tempfile.TemporaryDirectory() as cache_directory:
        # torch keeps precompiled headers in TMPDIR, regardless of its cache directory.
        caches = dict.fromkeys(
            ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR"), cache_directory
        )
        process = subprocess.run(
            command, env=os.environ | caches, cwd=Path(__file__).parents[1], capture_output=True, text=True
        )
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2]
        raise WrongResultError(reason) if process.returncode == _WRONG_RESULT_EXIT_CODE else RuntimeError(reason)
    return Candidate(lambda: None, seconds=float(process.stdout.split()[-1]))


def create_rule_jobs() -> Iterator[Job]:
    steps = {name: create_step_setup(factory, EXPECTED) for name, factory in IMPLEMENTATIONS.items()}
    yield Job("own rule", steps.pop("ours"), steps, Traffic(28), ("gpt2", "lora"))
    our_setup, torch_setup = (partial(_set_up_first_step, name) for name in ("ours", "torch compiled"))
    yield Job("own rule, first step", our_setup, {"torch compiled": torch_setup}, inputs=("gpt2", "lora"))


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[4]))
    try:
        print(_time_first_step(sys.argv[1], INPUTS[sys.argv[2]], sys.argv[3]))
    except WrongResultError as error:
        print(error, file=sys.stderr)
        sys.exit(_WRONG_RESULT_EXIT_CODE)
