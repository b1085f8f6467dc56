"""Other libraries' optimizers. Each is imported on first use, and raises on an unsupported device."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from perf.inputs import get_gradients
from perf.job import OptimizerFactory


def import_object(path: str) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def create_peer_factory(path: str, required_device: str | None = None, **options: Any) -> OptimizerFactory:
    def create_optimizer(groups: Any) -> torch.optim.Optimizer:
        if required_device not in (None, groups[0]["params"][0].device.type):
            raise NotImplementedError(f"runs only on {required_device}")
        return import_object(path)(groups, **options)

    return create_optimizer


def compile_optimizer(groups: Any, factory: OptimizerFactory = torch.optim.AdamW) -> torch.optim.Optimizer:
    if sum(len(group["params"]) for group in groups) > 200:
        raise NotImplementedError("takes minutes to compile for this many tensors")
    torch.compiler.reset()  # All optimizers share the wrapper of `step`, which would hit the recompile limit.
    optimizer = factory(groups)
    optimizer.step = torch.compile(optimizer.step)  # type: ignore[method-assign, assignment]
    return optimizer


class TorchRecipe:
    """The fastest form of torch's documented mixed-precision step, with fp32 masters for a 16-bit model."""

    def __init__(self, groups: Any, scales_loss: bool) -> None:
        self.params = [param for group in groups for param in group["params"]]
        self.has_masters = self.params[0].dtype != torch.float32
        if self.has_masters:
            groups = [group | {"params": [param.detach().float() for param in group["params"]]} for group in groups]
        self.masters = [master for group in groups for master in group["params"]]
        if self.has_masters:
            for master in self.masters:
                master.grad = torch.empty_like(master)
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.scaler = create_constant_scaler(torch.amp.GradScaler, self.params[0].device, scales_loss)

    @torch.no_grad()
    def step(self) -> None:
        if self.has_masters:
            torch._foreach_copy_(get_gradients(self.masters), get_gradients(self.params))
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.has_masters:
            torch._foreach_copy_(self.params, self.masters)


def create_constant_scaler(
    scaler_class: Callable[..., torch.amp.GradScaler], device: torch.device, enabled: bool
) -> torch.amp.GradScaler:
    """With a scale of 1, repeated unscaling does not change the gradients."""
    scaler = scaler_class(device.type, init_scale=1.0, growth_interval=10**9, enabled=enabled)
    scaler.scale(torch.ones((), device=device))
    return scaler
