"""Overheads besides the plain step: import, the first step, zero_grad, checkpoints, and steps over DTensors."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim import FusedAdamW
from perf.checks import WrongResultError, check_close, to_fp64
from perf.formulas import ADAMW
from perf.inputs import Input, get_gradients
from perf.job import Job, OptimizerFactory, Setup, create_checked_parameters, create_step_setup
from perf.timing import Candidate

TORCH_ADAMW: OptimizerFactory = partial(torch.optim.AdamW, fused=True)


def set_up_first_step(factory: OptimizerFactory, case: Input, device: str) -> Candidate:
    optimizer = factory(create_checked_parameters(factory, ADAMW, case, device))
    return Candidate(optimizer.step, optimizer.state.clear)


def set_up_zero_grad(factory: OptimizerFactory, case: Input, device: str) -> Candidate:
    params = case.create_parameters(device)
    optimizer, grads = factory(params), get_gradients(params)

    def restore_gradients() -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    optimizer.zero_grad()
    if get_gradients(params):
        raise WrongResultError("zero_grad left some gradients")
    return Candidate(optimizer.zero_grad, restore_gradients)


def _check_first_moments(optimizer: torch.optim.Optimizer, case: Input, params: list[Tensor]) -> None:
    """After one step, Adam's first moment is a tenth of the gradient."""
    saved, grads = optimizer.state_dict()["state"], get_gradients(params)
    for index in case.sample_indices:
        if index not in saved:
            raise WrongResultError(f"tensor {index} has no state")
        check_close(f"the moment of tensor {index}", saved[index]["exp_avg"], 0.1 * to_fp64(grads[index]))


def set_up_state_dict(factory: OptimizerFactory, case: Input, device: str) -> Candidate:
    optimizer = factory(params := case.create_parameters(device))
    optimizer.step()
    _check_first_moments(optimizer, case, params)
    return Candidate(optimizer.state_dict)


def set_up_load_state_dict(factory: OptimizerFactory, case: Input, device: str) -> Candidate:
    source = factory(params := case.create_parameters(device))
    source.step()
    optimizer, saved = factory(params), source.state_dict()
    optimizer.load_state_dict(saved)
    _check_first_moments(optimizer, case, params)
    return Candidate(lambda: optimizer.load_state_dict(saved))


@cache
def _get_single_rank_mesh(device: str) -> Any:
    dist.init_process_group("gloo" if device == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    return dist.device_mesh.init_device_mesh(device, (1,))


def create_dtensor_optimizer(factory: OptimizerFactory, groups: Any) -> torch.optim.Optimizer:
    """An optimizer for DTensors that share their memory with the given parameters and gradients."""
    from torch.distributed.tensor import DTensor, Shard

    def shard_param(param: Any) -> Tensor:
        shard = partial(DTensor.from_local, device_mesh=_get_single_rank_mesh(param.device.type), placements=[Shard(0)])
        result = torch.nn.Parameter(shard(param.detach()))
        result.grad = shard(param.grad)
        return result

    return factory([group | {"params": list(map(shard_param, group["params"]))} for group in groups])


def create_import_setup(module: str) -> Setup:
    return lambda case, device: Candidate(
        lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    )


def create_overhead_jobs() -> Iterator[Job]:
    setups: dict[str, Callable[[OptimizerFactory, Input, str], Candidate]] = {
        "first_step": set_up_first_step,
        "zero_grad": set_up_zero_grad,
        "state_dict": set_up_state_dict,
        "load_state_dict": set_up_load_state_dict,
    }
    for name, setup in setups.items():
        peers: dict[str, Setup] = {"torch fused": partial(setup, TORCH_ADAMW)}
        yield Job(f"chore {name}", partial(setup, FusedAdamW), peers, inputs=("gpt2", "tiny"))
    yield Job(
        "chore import",
        create_import_setup("fused_optim"),
        {"torch alone": create_import_setup("torch")},
        inputs=("single",),
    )
    yield Job(
        "DTensor AdamW",
        create_step_setup(partial(create_dtensor_optimizer, FusedAdamW), ADAMW),
        {"torch fused": create_step_setup(partial(create_dtensor_optimizer, TORCH_ADAMW), ADAMW)},
        inputs=("tiny",),
    )
