"""The nine families of bitsandbytes' optimizers. optim.py adds the 8bit, 32bit and Paged forms of each.

Groups have bitsandbytes' keys, so `betas` also holds SGD's momentum and dampening, and RMSprop's alpha and momentum.
`percentile_clipping`, `block_wise`, `skip_zeros` and our own options are keywords.
"""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

import fused_optim as core
from fused_optim.checkpoint.foreign import bitsandbytes
from fused_optim.compat.bitsandbytes.base import NumberedNaming, Optimizer8bit
from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.optimizer import Closure
from fused_optim.options.aliases import make_beta_aliases, make_fixed_aliases
from fused_optim.rule import StateKind
from fused_optim.state.conversion import drop_stale_slices
from fused_optim.state.spec import State

_LAMB_MAX_UNORM, _LARS_MAX_UNORM = 1.0, 0.02


def _disable_default_limit(settings: Settings, default: float) -> Settings:
    """The original ignores `max_unorm` for 8-bit blocks, so weights that start at zero can grow quickly.

    So at 8 bits the default value limits nothing. Any other value was asked for, and is honoured.
    """
    is_ignored = settings["state_format"] == "dynamic8" and settings["block_wise"] and settings["max_unorm"] == default
    # The limit is infinite and not 0, because the state still has `unorm_vec`, which needs the update's norm.
    return settings | {"max_unorm": math.inf} if is_ignored else settings


class _TwoMoments(Optimizer8bit):
    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}
    rule = staticmethod(core.FusedAdam.rule)
    state_naming = NumberedNaming(*state_kinds)
    aliases = Optimizer8bit.aliases | make_fixed_aliases(amsgrad=False)

    def _initialize_adam(self, params: ParamsT, arguments: Settings, options: Settings) -> None:
        if arguments.pop("amsgrad"):
            raise ValueError("bitsandbytes' state cannot hold amsgrad=True; use fused_optim.FusedAdamW")
        # The last three are AdEMAMix's, but the real classes expect them in a checkpoint.
        self._initialize(params, arguments | {"alpha": 0.0, "t_alpha": None, "t_beta3": None}, options)

    def rule_settings(self, settings: Settings) -> Settings:
        return settings | {"decoupled_weight_decay": settings.get("adam_w_mode", True)}


class Adam(_TwoMoments):
    """Adam (Kingma and Ba, arXiv 1412.6980), whose weight decay is decoupled, as in the original.

    `lr`, `betas`, `eps` and `weight_decay` are as in torch, and `amsgrad` must be False. `Optimizer8bit` describes the
    other arguments.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: Any = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0,
        amsgrad: bool = False, optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096,
        is_paged: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        self._initialize_adam(params, select_arguments(locals()), options)


class AdamW(Adam):
    """Adam with a default `weight_decay` of 0.01 (Loshchilov and Hutter, arXiv 1711.05101)."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: Any = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, is_paged: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, **select_arguments(locals()), **options)


class LAMB(_TwoMoments):
    """Adam whose update is at most `max_unorm` times the weight's norm. It has no trust ratio, as in the original."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, bias_correction: bool = True, betas: Any = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, amsgrad: bool = False, adam_w_mode: bool = True,
        optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096, max_unorm: float = _LAMB_MAX_UNORM,
        **options: Any,
    ) -> None:  # fmt: skip
        self._initialize_adam(params, select_arguments(locals()), options)

    def rule_settings(self, settings: Settings) -> Settings:
        return _disable_default_limit(super().rule_settings(settings), _LAMB_MAX_UNORM)


class AdEMAMix(Optimizer8bit):
    """AdEMAMix (Pagliardini et al., arXiv 2409.03137), with the arguments of `FusedAdEMAMix` and of `Optimizer8bit`.

    As in the original, `state1` stacks the fast average and the slow one.
    """

    state_kinds = core.FusedAdEMAMix.state_kinds
    rule = staticmethod(core.FusedAdEMAMix.rule)
    option_specs = core.FusedAdEMAMix.option_specs
    state_naming = NumberedNaming(*state_kinds, stacks_third=True)

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: Any = (0.9, 0.999, 0.9999), alpha: float = 5.0,
        t_alpha: int | None = None, t_beta3: int | None = None, eps: float = 1e-8, weight_decay: float = 1e-2,
        optim_bits: int = 32, min_8bit_size: int = 4096, is_paged: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        self._initialize(params, select_arguments(locals()), options)

    def prepare_backward(self) -> None:
        drop_stale_slices(self.state.values(), self.state_store.schema)
        super().prepare_backward()

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        drop_stale_slices(self.state.values(), self.state_store.schema)
        return super().take_step(closure, gate)

    def export_state(self, param: Tensor, state: State) -> State:
        return bitsandbytes.stack_moments(super().export_state(param, state))

    def import_state(self, saved: State) -> State:
        return bitsandbytes.unstack_moments(saved)


class Lion(Optimizer8bit):
    """Lion (Chen et al., arXiv 2302.06675), with decoupled `weight_decay`.

    The first of `betas` mixes the update, and the second decays the moment. `Optimizer8bit` describes the other
    arguments.
    """

    state_kinds = {"exp_avg": "signed"}
    rule = staticmethod(core.FusedLion.rule)
    state_naming = NumberedNaming(*state_kinds)

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: Any = (0.9, 0.99), weight_decay: float = 0,
        optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096, is_paged: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        self._initialize(params, select_arguments(locals()) | {"eps": 0.0}, options)


class SGD(Optimizer8bit):
    """SGD with the arguments of torch's and of `Optimizer8bit`. `momentum` must not be 0."""

    state_kinds = {"momentum_buffer": StateKind("signed", switch="momentum")}
    rule = staticmethod(core.FusedSGD.rule)
    decouples_weight_decay = False
    state_naming = NumberedNaming(*state_kinds)
    aliases = Optimizer8bit.aliases | make_beta_aliases("momentum", "dampening")

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0, dampening: float = 0, weight_decay: float = 0,
        nesterov: bool = False, optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096, **options: Any,
    ) -> None:  # fmt: skip
        if momentum == 0:
            raise NotImplementedError("without momentum there is no state to quantize; use fused_optim.FusedSGD")
        arguments = select_arguments(locals(), "momentum", "dampening")
        self._initialize(params, arguments | {"betas": (momentum, dampening), "eps": 0.0}, options)

    def rule_settings(self, settings: Settings) -> Settings:
        return settings | dict(zip(("momentum", "dampening"), settings["betas"], strict=True))


class LARS(SGD):
    """SGD whose update is at most `max_unorm` times the weight's norm."""

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0, dampening: float = 0, weight_decay: float = 0,
        nesterov: bool = False, optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096,
        max_unorm: float = _LARS_MAX_UNORM, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, **select_arguments(locals()), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        return _disable_default_limit(super().rule_settings(settings), _LARS_MAX_UNORM)


class RMSprop(Optimizer8bit):
    """RMSprop with the arguments of torch's and of `Optimizer8bit`. `centered` must be False."""

    state_kinds = {"square_avg": "positive", "momentum_buffer": StateKind("signed", switch="momentum")}
    rule = staticmethod(core.FusedRMSprop.rule)
    decouples_weight_decay = False
    state_naming = NumberedNaming(*state_kinds)
    aliases = Optimizer8bit.aliases | make_beta_aliases("alpha", "momentum") | make_fixed_aliases(centered=False)

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0,
        momentum: float = 0, centered: bool = False, optim_bits: int = 32, args: Any = None, min_8bit_size: int = 4096,
        **options: Any,
    ) -> None:  # fmt: skip
        if centered:
            raise NotImplementedError("bitsandbytes' state cannot hold centered=True; use fused_optim.FusedRMSprop")
        arguments = select_arguments(locals(), "alpha", "momentum", "centered")
        self._initialize(params, arguments | {"betas": (alpha, momentum)}, options)

    def rule_settings(self, settings: Settings) -> Settings:
        return settings | dict(zip(("alpha", "momentum"), settings["betas"], strict=True))


class Adagrad(Optimizer8bit):
    """Adagrad (Duchi et al., JMLR 2011), with the arguments of torch's and of `Optimizer8bit`.

    `lr_decay` and `initial_accumulator_value` must be 0.
    """

    state_kinds = {"sum": "positive"}
    rule = staticmethod(core.FusedAdagrad.rule)
    decouples_weight_decay = False
    state_naming = NumberedNaming(*state_kinds)
    aliases = Optimizer8bit.aliases | make_fixed_aliases(lr_decay=0, initial_accumulator_value=0)

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, optim_bits: int = 32, args: Any = None,
        min_8bit_size: int = 4096, **options: Any,
    ) -> None:  # fmt: skip
        if lr_decay or initial_accumulator_value:
            raise ValueError(
                "lr_decay and initial_accumulator_value must be 0 here; fused_optim.FusedAdagrad takes both"
            )
        arguments = select_arguments(locals(), "lr_decay", "initial_accumulator_value")
        self._initialize(params, arguments | {"betas": (0.0, 0.0)}, options)
