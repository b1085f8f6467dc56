"""NovoGrad."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.checkpoint.foreign import apex
from fused_optim.constructor import select_arguments
from fused_optim.groups import Group, Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.state.spec import State
from mta.ops.rules import compute_novograd_update


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad (Ginsburg et al., arXiv 1905.11286), with the paper's formula by default, and apex's variants.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        bias_correction: Whether to correct the averages' bias toward zero.
        betas: The decay rates of the moment, and of the average of the gradient's norm.
        eps: Added to that norm.
        weight_decay: The decay coefficient.
        reg_inside_moment: Whether the moment averages the normalized gradient and the decay, as in the paper.
            Otherwise it averages the gradient and is normalized afterwards, and the decay is decoupled.
        grad_averaging: Whether the gradient enters the moment times 1 - beta1.
        norm_type: 2, or 0 for the largest magnitude.
        init_zero: Whether the average of the norm starts at 0, and not at the first norm that is not zero.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedNovoGrad([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9876, -1.9008])
    """

    state_kinds = {"exp_avg": "signed", apex.RUNNING_NORM: "tensor"}
    rule = staticmethod(compute_novograd_update)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = False,
        betas: Betas = (0.95, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        reg_inside_moment: bool = True,
        grad_averaging: bool = False,
        norm_type: int = 2,
        init_zero: bool = False,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        if settings["norm_type"] not in (0, 2):
            raise ValueError(f"norm_type must be 2, or 0 for the largest magnitude, not {settings['norm_type']!r}")
        return settings

    def complete_saved_state(self, saved: State, group: Group, param: Tensor) -> State:
        """apex stores the norms in the group, from which `import_group` copies them, and has none before a step."""
        if apex.RUNNING_NORM not in saved and "exp_avg_sq" not in group and saved.get("step", group.get("step")):
            raise ValueError(f"the checkpoint's state lacks {apex.RUNNING_NORM!r}, and its group lacks 'exp_avg_sq'")
        return {apex.RUNNING_NORM: 0.0} | saved

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        super().import_group(group, params, loaded)
        apex.move_norms(group, params, loaded)
