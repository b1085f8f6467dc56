"""Adam and AdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas, Options
from fused_optim.rule import StateKind
from mta.ops.rules import compute_adam_update


def resolve_decay_mode(adam_w_mode: bool, decoupled_weight_decay: bool | None) -> bool:
    """Returns whether weight decay is decoupled, given apex's argument, whose default is True, and torch's."""
    if decoupled_weight_decay and not adam_w_mode:
        raise ValueError("decoupled_weight_decay=True contradicts adam_w_mode=False; pass only one of them")
    return adam_w_mode if decoupled_weight_decay is None else decoupled_weight_decay


class FusedAdam(FusedOptimizer):
    """Adam (Kingma and Ba, arXiv 1412.6980), with apex's constructor.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        bias_correction: Whether to correct the moments' bias toward zero.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment.
        adam_w_mode: Whether weight decay is decoupled, as in AdamW. Otherwise it is added to the gradient.
        weight_decay: The decay coefficient.
        amsgrad: Whether to divide by the largest second moment so far (Reddi et al., arXiv 1904.09237).
        set_grad_none: The default of `zero_grad(set_to_none)`.
        capturable: Keeps lr on the device, for CUDA graphs.
        master_weights: Whether 16-bit parameters get fp32 masters. By default they do.
        decoupled_weight_decay: torch's name for `adam_w_mode`, and its key in the groups.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9000, -1.9000])
    """

    state_kinds = {
        "exp_avg": "signed",
        "exp_avg_sq": "positive",
        "max_exp_avg_sq": StateKind("positive", switch="amsgrad", is_cumulative=True),
    }
    rule = staticmethod(compute_adam_update)
    aliases = FusedOptimizer.aliases | {"adam_w_mode": "decoupled_weight_decay"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool | None = None,
        *,
        decoupled_weight_decay: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = select_arguments(locals(), "adam_w_mode", "set_grad_none", "capturable", "master_weights")
        hyperparameters["decoupled_weight_decay"] = resolve_decay_mode(adam_w_mode, decoupled_weight_decay)
        self.set_grad_none = set_grad_none
        super().__init__(params, hyperparameters, capturable=capturable, master_weights=master_weights, **options)


class FusedAdamW(FusedAdam):
    """AdamW (Loshchilov and Hutter, arXiv 1711.05101), with the constructor and the checkpoints of torch.optim.AdamW.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment.
        weight_decay: Each step first multiplies the weight by 1 - lr * weight_decay.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdamW([weight], lr=0.1, weight_decay=0.5)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.8500, -1.8000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, lr, True, betas, eps, True, weight_decay, amsgrad, maximize=maximize, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, a checkpoint of plain Adam does not turn this into one: each group keeps its kind of decay."""
        key = "decoupled_weight_decay"
        for loaded, live in zip(state["param_groups"], getattr(self, "param_groups", ()), strict=False):
            loaded[key] = live[key]
        super().__setstate__(state)
