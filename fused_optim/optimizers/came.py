"""CAME."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.optimizer import FusedOptimizer
from fused_optim.optimizers.adafactor import compute_rms, normalize_by_factors
from fused_optim.options.registry import AllOptions
from fused_optim.options.spec import OptionSpec
from mta.ops.formulas import clamp_eps


class FusedCAME(FusedOptimizer):
    """CAME (Luo et al., arXiv 2307.02047), with the constructor and the checkpoints of came-pytorch's.

    It averages Adafactor's updates, and divides that average by a factored estimate of how far they deviate from it.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate, which is required.
        eps: The first is added to the squared gradient, and the second to the squared deviation.
        clip_threshold: The largest RMS of a tensor's update, before it is averaged.
        betas: The decay rates of the updates, the squared gradients and the squared deviations.
        weight_decay: Each step multiplies the weight by 1 - lr * weight_decay.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedCAME([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9900, -1.9900])
    """

    state_kinds = {
        "exp_avg": "signed",
        "exp_avg_sq": "positive",
        "exp_avg_sq_row": "row",
        "exp_avg_sq_col": "column",
        "exp_avg_res_row": "row",
        "exp_avg_res_col": "column",
        "RMS": "tensor",
    }
    option_specs = (
        OptionSpec("eps[0]", interval="[0, inf)"),
        OptionSpec("eps[1]", interval="[0, inf)"),
        OptionSpec("clip_threshold", interval="(0, inf]"),
    )

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, eps: Any = (1e-30, 1e-16), clip_threshold: Any = 1.0,
        betas: Any = (0.9, 0.999, 0.9999),
    ) -> Any:  # fmt: skip
        """Algorithm 2 of the paper. A vector has a full second moment, and no estimate of the deviation."""
        state.RMS, squares = compute_rms(param), grad * grad
        if grad.dim() >= 2:
            rows, columns = state.exp_avg_sq_row, state.exp_avg_sq_col
            update = normalize_by_factors(grad, squares, rows, columns, eps[0], 1 - betas[1])
        else:
            update = grad / clamp_eps(state.exp_avg_sq.lerp_(squares + eps[0], 1 - betas[1])).sqrt()
        update = update / (compute_rms(update) / clip_threshold).clamp(min=1)
        average = state.exp_avg.lerp_(update, 1 - betas[0])
        if grad.dim() < 2:
            return average
        rows, columns = state.exp_avg_res_row, state.exp_avg_res_col
        return normalize_by_factors(average, (update - average).square(), rows, columns, eps[1], 1 - betas[2])

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)
