"""Adagrad."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import StateKind
from fused_optim.state.param_registry import is_trainable
from mta.ops.rules import compute_adagrad_update


class FusedAdagrad(FusedOptimizer):
    """Adagrad (Duchi et al., JMLR 2011), with the constructor and the checkpoints of torch.optim.Adagrad.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        lr_decay: Step t divides the learning rate by 1 + (t - 1) * lr_decay.
        weight_decay: It is added to the gradient, unless `adagrad_w_mode` decouples it.
        initial_accumulator_value: Where the sum of squares starts.
        eps: Added to the root of that sum.
        adagrad_w_mode: apex's name for decoupled weight decay.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdagrad([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9000, -1.9000])
    """

    state_kinds = {"sum": StateKind("positive", initial="initial_accumulator_value", is_cumulative=True)}
    decouples_weight_decay = False
    takes_sparse_gradients = True
    rule = staticmethod(compute_adagrad_update)
    option_specs: ClassVar[tuple[OptionSpec, ...]] = (
        OptionSpec("lr_decay", interval="[0, inf)"),
        OptionSpec("initial_accumulator_value", interval="[0, inf)", is_static=True),
    )
    aliases = FusedOptimizer.aliases | {"adagrad_w_mode": "decoupled_weight_decay"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        adagrad_w_mode: bool = False,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        hyperparameters = select_arguments(locals(), "adagrad_w_mode") | {"decoupled_weight_decay": adagrad_w_mode}
        super().__init__(params, hyperparameters, **options)

    def rests_at_zero_gradient(self, settings: Settings) -> bool:
        return self.rule is FusedAdagrad.rule

    def share_memory(self) -> None:
        """Creates the state, and moves it to shared memory for training in several processes.

        As in torch, each process keeps its own step count.
        """
        infos = [info for info in self.roster.iter_param_infos() if is_trainable(info.param)]
        self.state_store.ensure_state([info for info in infos if info.param.requires_grad])
        for info in infos:
            for key, value in self.state.get(info.param, {}).items():
                if key != "step" and isinstance(value, Tensor):
                    value.share_memory_()
