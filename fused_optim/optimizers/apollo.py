"""APOLLO and APOLLO-Mini."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.matrix.function import matrix_function
from fused_optim.optimizer import FusedOptimizer
from fused_optim.optimizers import galore
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.rule import StateKind
from fused_optim.state.param_registry import ParamInfo

_MAX_NORM_GROWTH, _NORM_EPS = 1.01, 1e-8


def _split_seed(seed: int) -> Tensor:
    """The CPU's generator reads 32 bits of a seed. fp32 holds each half of them exactly."""
    return torch.tensor(divmod(seed % 2**32, 2**16), dtype=torch.float32, device="cpu")


def _draw_projectors_(projectors: Tensor, seeds: Tensor, rank: int) -> None:
    """Also advances `seeds`. It draws on the CPU, so that all devices get the same projectors."""
    generator, next_seeds = torch.Generator(), []
    for projector, (high, low) in zip(projectors, seeds.long().tolist(), strict=True):
        seed = high << 16 | low
        values = torch.randn(projector.shape, generator=generator.manual_seed(seed), dtype=torch.float32, device="cpu")
        projector.copy_(values.div_(rank**0.5))
        integers = torch.randint(2**63 - 1, (15,), generator=generator.manual_seed(seed), device="cpu")
        next_seeds.append(_split_seed(int(integers[-1])))
    seeds.copy_(torch.stack(next_seeds))


@matrix_function
def _scale_gradient(
    grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, projector: Tensor, previous_norm: Tensor,
    seed: Tensor | None = None, *, betas: Betas, eps: float, proj_type: str, step: int, gap: int, scale_type: str,
    front_scale: float, limits_growth: bool,
) -> Tensor:  # fmt: skip
    is_right = galore.is_right_projection(grad.shape, proj_type)
    oriented = grad.mT if is_right else grad
    if (step - 1) % gap == 0:
        if seed is None:
            galore.refresh_projector_(projector, oriented)
        else:  # The reference draws a left projector in the shape (rows, rank).
            _draw_projectors_(projector if is_right else projector.mT, seed, rank=projector.shape[1])
    projected = projector @ oriented
    direction = galore.compute_adam_direction(projected, exp_avg, exp_avg_sq, betas, eps)
    dims = (1, 2) if scale_type == "tensor" else 1
    direction_norms, projected_norms = (x.square_().sum(dims, keepdim=True).sqrt_() for x in (direction, projected))
    oriented.mul_(front_scale * direction_norms / (projected_norms + _NORM_EPS))
    if limits_growth:
        norm = vector_norm(vector_norm(grad, dim=2), dim=1, keepdim=True)  # In two stages, for accuracy in fp32.
        # A norm of 0 sets no limit. Otherwise one zero gradient would suppress the next thousand updates.
        growth = torch.where(previous_norm > 0, norm / (previous_norm + _NORM_EPS), 0)
        factor = _MAX_NORM_GROWTH / growth.clamp(min=_MAX_NORM_GROWTH)
        previous_norm.copy_(norm * factor)
        grad.mul_(factor.unsqueeze(2))
    return grad


class FusedAPOLLO(FusedOptimizer):
    """APOLLO (Zhu et al., arXiv 2412.05270), with the constructor and the group keys of apollo-torch's APOLLOAdamW.

    It runs Adam on a random projection of each gradient, and scales the whole gradient as Adam has scaled that
    projection. Vectors, and the groups without a `rank`, take AdamW steps. APOLLO-Mini has `rank=1`,
    `scale_type="tensor"` and `scale=128`.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment, before bias correction.
        weight_decay: Each step ends by multiplying the weight by 1 - lr * weight_decay.
        correct_bias: Whether to correct the moments' bias toward zero.
        scale_front: Whether `scale` applies before the limit on the growth of the norm, instead of after it.
        disable_nl: Whether the norm of a scaled gradient may grow by more than 1% per step.
        no_deprecation_warning: It is ignored.
        rank: The size of the projected dimension, or None for no projection.
        proj: "random", or "svd" for GaLore's projector.
        scale_type: "channel" for a factor per index of the other dimension, or "tensor" for one per matrix.
        update_proj_gap: The number of steps from one projector to the next.
        scale: Its square root multiplies the update of a projected matrix.
        proj_type: Which dimension is projected: the shorter ("std"), the longer ("reverse_std"), the rows ("left") or
            the columns ("right").
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.zeros(2, 2)
        >>> optimizer = FusedAPOLLO([{"params": [weight], "rank": 1}], lr=0.1)
        >>> weight.grad = torch.tensor([[5.0, 0.0], [0.0, -0.5]])
        >>> optimizer.step()
        >>> weight.diagonal().sign()
        tensor([-1.,  1.])
    """

    state_kinds = {
        **{name: kind for name, kind in galore.FusedGaLore.state_kinds.items() if name != "left_projector"},
        "scaled_grad_norm": StateKind("matrix", shape=(1,)),
        "seed": StateKind("matrix", shape=(2,)),
    }
    option_specs = galore.FusedGaLore.option_specs

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, lr: Any = 1e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-6,
        weight_decay: Any = 0.0, correct_bias: bool = True, scale_front: bool = False, disable_nl: bool = False,
        rank: Any = None, proj: str = "random", scale_type: str = "channel", update_proj_gap: Any = 200,
        scale: Any = 1.0, proj_type: str = "std",
    ) -> Any:  # fmt: skip
        """Algorithm 1 of the paper, with its norm-growth limiter."""
        factor = galore.compute_step_factor(state.step, betas, correct_bias, lr * weight_decay)
        if rank is None or grad.dim() < 2:
            direction = galore.compute_adam_direction(grad, state.exp_avg, state.exp_avg_sq, betas, eps)
        else:
            front_scale, back_scale = (scale**0.5, 1) if scale_front else (1, scale**0.5)
            direction = back_scale * _scale_gradient(
                grad, state.low_rank_exp_avg, state.low_rank_exp_avg_sq, state.projector, state.scaled_grad_norm,
                *([state.seed] if proj == "random" else []), betas=betas, eps=eps, proj_type=proj_type, step=state.step,
                gap=update_proj_gap, scale_type=scale_type, front_scale=front_scale, limits_growth=not disable_nl,
            )  # fmt: skip
        return factor * direction + weight_decay * param

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool = True,
        *,
        rank: int | None = None,
        proj: str = "random",
        scale_type: str = "channel",
        update_proj_gap: int = 200,
        scale: float = 1.0,
        proj_type: str = "std",
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals(), "no_deprecation_warning"), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        galore.check_choice(settings, "proj", ("random", "svd"))
        galore.check_choice(settings, "scale_type", ("channel", "tensor"))
        galore.check_choice(settings, "proj_type", galore.ONE_SIDED_TYPES)
        return settings

    def prepare_state(self, members: list[ParamInfo]) -> None:
        """A parameter's first seed is its index, counted from 1."""
        params = [param for param, layout, _ in members if "seed" in layout.shaped_names and param.numel()]
        if unseeded := [param for param in params if "seed" not in self.state[param]]:
            indices = self.get_param_indices()
            for param in unseeded:
                self.state[param]["seed"] = _split_seed(indices[param] + 1).to(param.device)
