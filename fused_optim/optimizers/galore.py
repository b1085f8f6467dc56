"""GaLore, and the projections and the low-rank Adam that APOLLO shares with it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.matrix.function import matrix_function
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import StateKind
from mta.ops.formulas import clamp_eps

ONE_SIDED_TYPES = ("std", "reverse_std", "left", "right")


def is_right_projection(shape: tuple[int, ...], proj_type: str) -> bool:
    """Whether `projector` reduces the number of columns, instead of that of rows. For "full" it does."""
    is_tall = shape[-2] >= shape[-1]
    return {"std": is_tall, "reverse_std": not is_tall, "left": False}.get(proj_type, True)


def _get_rank(shape: tuple[int, ...], settings: Settings) -> int:
    """A matrix has only min(shape) singular vectors. APOLLO's random projector can have more rows."""
    return int(settings["rank"] if settings.get("proj") == "random" else min(settings["rank"], *shape))


def _get_projector_shape(shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    return _get_rank(shape, settings), shape[1 if is_right_projection(shape, settings["proj_type"]) else 0]


def _get_moment_shape(shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    """The rank comes first on either side, because products with few columns are slow."""
    rank, proj_type = _get_rank(shape, settings), settings["proj_type"]
    return rank, rank if proj_type == "full" else shape[0 if is_right_projection(shape, proj_type) else 1]


def check_choice(settings: Settings, name: str, choices: tuple[str, ...]) -> None:
    """Raises unless the setting `name` is one of `choices`."""
    if settings[name] not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {settings[name]!r}")


def refresh_projector_(projector: Tensor, stack: Tensor) -> None:
    """Overwrites the rows of `projector` with the leading left singular vectors of `stack`."""
    stack = stack.double().nan_to_num_(0, 0, 0)  # eigh would raise in the middle of a step.
    is_wide = stack.shape[1] <= stack.shape[2]
    # The Gram matrix squares the condition number. In fp64 this is still more accurate than an fp32 SVD, and faster.
    vectors = torch.linalg.eigh(stack @ stack.mT if is_wide else stack.mT @ stack)[1]
    vectors = vectors[..., -projector.shape[1] :].flip(2)
    vectors = (vectors if is_wide else torch.linalg.qr(stack @ vectors)[0]).mT
    # The moments are kept, so each vector takes the sign nearer to its predecessor, whichever the solver has returned.
    projector.copy_(torch.where((vectors * projector).sum(2, keepdim=True) < 0, -vectors, vectors))


def compute_adam_direction(grad: Any, exp_avg: Any, exp_avg_sq: Any, betas: Any, eps: Any) -> Any:
    """Updates the moments in place, and returns their quotient without bias correction."""
    exp_avg.lerp_(grad, 1 - betas[0])
    exp_avg_sq.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    return exp_avg / exp_avg_sq.sqrt().add_(clamp_eps(eps))


def compute_step_factor(step: Any, betas: Any, correct_bias: bool, decay_rate: Any) -> Any:
    """Returns the bias correction. The reference decays the weight after the update, so the update decays too."""
    return (1 - decay_rate) * ((1 - betas[1] ** step) ** 0.5 / (1 - betas[0] ** step) if correct_bias else 1)


@matrix_function
def _compute_low_rank_update(
    grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, projector: Tensor, left_projector: Tensor | None = None, *,
    betas: Betas, eps: float, proj_type: str, step: int, gap: int,
) -> Tensor:  # fmt: skip
    is_right = is_right_projection(grad.shape, proj_type)
    oriented = grad.mT if is_right else grad
    if (step - 1) % gap == 0:
        refresh_projector_(projector, oriented)
        if left_projector is not None:
            refresh_projector_(left_projector, grad)
    if left_projector is None:
        direction = compute_adam_direction(projector @ oriented, exp_avg, exp_avg_sq, betas, eps)
    else:
        projected = projector @ oriented @ left_projector.mT
        direction = compute_adam_direction(projected, exp_avg, exp_avg_sq, betas, eps) @ left_projector
    return torch.bmm(direction.mT, projector, out=grad) if is_right else torch.bmm(projector.mT, direction, out=grad)


class FusedGaLore(FusedOptimizer):
    """GaLore (Zhao et al., arXiv 2403.03507), with the constructor and the group keys of galore-torch's GaLoreAdamW.

    It runs Adam on each gradient's projection onto its leading singular vectors. Vectors, and the groups without a
    `rank`, take AdamW steps.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment, before bias correction.
        weight_decay: Each step ends by multiplying the weight by 1 - lr * weight_decay.
        correct_bias: Whether to correct the moments' bias toward zero.
        no_deprecation_warning: It is ignored.
        rank: The number of singular vectors, or None for no projection.
        update_proj_gap: The number of steps from one computation of the singular vectors to the next.
        scale: Multiplies the update of a projected matrix.
        proj_type: Which dimension is reduced to `rank`: the shorter ("std"), the longer ("reverse_std"), the rows
            ("left"), the columns ("right") or both ("full").
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.zeros(2, 2)
        >>> optimizer = FusedGaLore([{"params": [weight], "rank": 1, "scale": 1.0}], lr=0.1)
        >>> weight.grad = torch.tensor([[5.0, 0.0], [0.0, -0.5]])
        >>> optimizer.step()
        >>> weight.diagonal()
        tensor([-0.1000,  0.0000])
    """

    state_kinds = {
        "exp_avg": "signed",
        "exp_avg_sq": "positive",
        "low_rank_exp_avg": StateKind("signed", shape=_get_moment_shape),
        "low_rank_exp_avg_sq": StateKind("positive", shape=_get_moment_shape),
        "projector": StateKind("matrix", shape=_get_projector_shape, restarts_count=True),
        "left_projector": StateKind("matrix", shape=lambda shape, settings: (_get_rank(shape, settings), shape[0])),
    }
    option_specs = (
        OptionSpec("rank", value_type=int, interval="[1, 65536]", is_optional=True),
        OptionSpec("update_proj_gap", value_type=int, interval="[1, inf)"),
        OptionSpec("scale", interval="[0, inf)"),
    )

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, lr: Any = 1e-3, betas: Any = (0.9, 0.999), eps: Any = 1e-6,
        weight_decay: Any = 0.0, correct_bias: bool = True, rank: Any = None, update_proj_gap: Any = 200,
        scale: Any = 0.25, proj_type: str = "std",
    ) -> Any:  # fmt: skip
        """Algorithm 2 of the paper."""
        factor = compute_step_factor(state.step, betas, correct_bias, lr * weight_decay)
        if rank is None or grad.dim() < 2:
            direction = compute_adam_direction(grad, state.exp_avg, state.exp_avg_sq, betas, eps)
        else:
            projectors = (state.projector, state.left_projector) if proj_type == "full" else (state.projector,)
            direction = scale * _compute_low_rank_update(
                grad, state.low_rank_exp_avg, state.low_rank_exp_avg_sq, *projectors, betas=betas, eps=eps,
                proj_type=proj_type, step=state.step, gap=update_proj_gap,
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
        no_deprecation_warning: bool = False,
        *,
        rank: int | None = None,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: str = "std",
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals(), "no_deprecation_warning"), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        check_choice(settings, "proj_type", (*ONE_SIDED_TYPES, "full"))
        return settings
