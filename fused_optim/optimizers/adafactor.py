"""Adafactor."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Group, Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import AtRate, StateKind
from fused_optim.state.spec import State
from mta.ops.formulas import clamp_eps


def compute_rms(values: Any) -> Any:
    """Returns the root of the mean square."""
    return values.square().mean().sqrt()


def normalize_by_factors(values: Any, squares: Any, rows: Any, columns: Any, eps: Any, weight: Any) -> Any:
    """Averages `squares` into `rows` and `columns`, and divides `values` by the root of their rank-1 estimate."""
    rows.lerp_(squares.mean(-1, keepdim=True) + eps, weight)
    columns.lerp_(squares.mean(-2, keepdim=True) + eps, weight)
    # The roots come first, since a row without gradients over the mean of the rows can be too small for fp32.
    return values * (rows.mean(-2, keepdim=True).sqrt() / clamp_eps(rows).sqrt()) * clamp_eps(columns).rsqrt()


def _compute_relative_step(step: Any, warmup_init: bool) -> Any:
    return (step**-0.5).clamp(max=1e-6 * step if warmup_init else 1e-2)


class FusedAdafactor(FusedOptimizer):
    """Adafactor (Shazeer and Stern, arXiv 1804.04235), with the constructor and the checkpoints of transformers'.

    For a tensor of two dimensions or more, it keeps the second moment only per row and per column of the last two.
    torch.optim.Adafactor has other arguments and takes other steps.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate. It must be None with `relative_step`, and a number without.
        eps: The first is added to the squared gradient. The second is the minimum RMS by which a step is scaled.
        clip_threshold: The largest RMS of a tensor's update, before the learning rate.
        decay_rate: The weight of the new squares in the second moment is the step count to this power.
        beta1: The decay rate of the average of the steps. With None there is no such average.
        weight_decay: Each step multiplies the weight by 1 - weight_decay times the tensor's learning rate.
        scale_parameter: Whether a tensor's learning rate is multiplied by the RMS of its weights.
        relative_step: Whether the learning rate is 1 / sqrt(step), and at most 0.01.
        warmup_init: Whether that limit is 1e-6 * step instead.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([[1.0, -2.0]])
        >>> optimizer = FusedAdafactor([weight], lr=0.1, scale_parameter=False, relative_step=False)
        >>> weight.grad = torch.tensor([[0.5, -4.0]])
        >>> optimizer.step()
        >>> weight
        tensor([[ 0.9000, -1.9000]])
    """

    state_kinds = {
        "exp_avg": StateKind("signed", switch="beta1"),
        "exp_avg_sq": "positive",
        "exp_avg_sq_row": "row",
        "exp_avg_sq_col": "column",
        "RMS": "tensor",
    }
    option_specs = (
        OptionSpec("eps[0]", interval="[0, inf)"),
        OptionSpec("eps[1]", interval="[0, inf)"),
        OptionSpec("clip_threshold", interval="(0, inf]"),
        OptionSpec("decay_rate", interval="(-inf, 0]"),
        OptionSpec("beta1", interval="[0, 1)"),
    )

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, lr: Any = None, eps: Any = (1e-30, 1e-3), clip_threshold: Any = 1.0,
        decay_rate: Any = -0.8, beta1: Any = None, scale_parameter: bool = True, relative_step: bool = True,
        warmup_init: bool = False,
    ) -> AtRate:  # fmt: skip
        """Algorithms 4 and 5 of the paper."""
        rate = _compute_relative_step(state.step, warmup_init) if relative_step else lr
        if scale_parameter:
            state.RMS = compute_rms(param)
            rate = rate * state.RMS.clamp(min=eps[1])
        decay_weight, squares = state.step**decay_rate, grad * grad
        if grad.dim() >= 2:
            rows, columns = state.exp_avg_sq_row, state.exp_avg_sq_col
            update = normalize_by_factors(grad, squares, rows, columns, eps[0], decay_weight)
        else:
            update = grad / clamp_eps(state.exp_avg_sq.lerp_(squares + eps[0], decay_weight)).sqrt()
        update = update / (compute_rms(update) / clip_threshold).clamp(min=1)
        if beta1 is None:
            return AtRate(update, rate)
        param -= state.exp_avg.lerp_(rate * update, 1 - beta1)  # In transformers, the average includes the rate.
        return AtRate(None, rate)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("relative_step=True sets the learning rate itself: pass relative_step=False, or no lr")
        super().__init__(params, select_arguments(locals()), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        if settings["warmup_init"] and not settings["relative_step"]:
            raise ValueError("warmup_init=True needs relative_step=True")
        return settings

    @staticmethod
    def _get_lr(group: Group, state: State) -> float:
        """The learning rate of a tensor's last step. transformers' AdafactorSchedule calls this to log it."""
        if "step" not in state:  # Its gradient is still accumulating for the first step.
            return 0.0
        rate = (
            _compute_relative_step(state["step"].double(), group["warmup_init"])
            if group["relative_step"]
            else group["lr"]
        )
        return float(rate) * (max(float(state["RMS"]), group["eps"][1]) if group["scale_parameter"] else 1)
