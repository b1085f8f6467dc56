"""What all of bitsandbytes' optimizers share: the keys of their state, their checkpoints and their overrides."""

import math
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.checkpoint.foreign import bitsandbytes
from fused_optim.checkpoint.saved_state import encode_block_order
from fused_optim.compat._common import IntegerStepAdapter, disable_master_weights
from fused_optim.compat.bitsandbytes.manager import get_param_overrides
from fused_optim.groups import Settings
from fused_optim.optimizer import Closure
from fused_optim.options.aliases import Aliases
from fused_optim.options.clipping import MAX_UNORM, NORM_HISTORY, PERCENTILE_CLIPPING, limit_update_norm
from fused_optim.options.context import StepContext
from fused_optim.options.spec import OptionSpec, convert_to_builtin
from fused_optim.state.param_registry import ParamInfo
from fused_optim.state.schema import StateNaming, StateSchema
from fused_optim.state.spec import KINDS, State, StateSpec
from mta.formats.encoded import FORMATS, Encoded, convert_format
from mta.runtime.tensors import is_dtensor

_FROM_ARGS = ("optim_bits", "min_8bit_size", "percentile_clipping", "block_wise", "max_unorm", "skip_zeros")
_UPDATE_SQUARES = StateSpec("unorm_vec", KINDS["tensor"], fixed_shape=(1,))


class NumberedNaming(StateNaming):
    """bitsandbytes' keys: `state1`, `state2` and so on for the moments in the given order, and `absmax1` likewise."""

    wraps_moments = False

    def __init__(self, *names: str, stacks_third: bool = False) -> None:
        """With `stacks_third`, `state1` and its scales show the first moment and the third, as AdEMAMix's do."""
        self.names = names
        if stacks_third:
            self.stacked_keys = {f"{stem}1": f"{stem}3" for stem in ("state", "absmax", "max")}

    def encode(self, spec: StateSpec, state_format: str, block_wise: bool) -> StateSpec:
        number = 1 + self.names.index(spec.name)
        if state_format == "fp32":
            return replace(spec, format=FORMATS["fp32"], key=f"state{number}", aux_key=None)
        if state_format != "dynamic8":
            raise ValueError(f"bitsandbytes' state cannot hold state_format={state_format!r}; use our own classes")
        format, stem = bitsandbytes.get_dynamic_format(number, spec, block_wise), "absmax" if block_wise else "max"
        return replace(spec, format=format, key=f"state{number}", aux_key=f"{stem}{number}")

    def iter_encodings(self, spec: StateSpec) -> Iterator[StateSpec]:
        return (self.encode(spec, *options) for options in (("fp32", True), ("dynamic8", True), ("dynamic8", False)))

    def add_entries(self, entries: State, param_info: ParamInfo, schema: StateSchema) -> None:
        for number, name in enumerate(self.names, 1):
            entries.pop(f"qmap{number}", None)
            entries.pop(f"new_max{number}", None)
            if (spec := schema.find_encoding(entries, schema.specs[name])) and spec.aux_key:
                scales, table = entries[spec.aux_key], bitsandbytes.get_dynamic_map("signed" in spec.format.name)
                entries[f"qmap{number}"] = table.to(scales.device, copy=True)
                if spec.format.is_tensorwise:
                    entries[f"new_max{number}"] = torch.zeros_like(scales)


def _limit_and_store_update_norm(context: StepContext) -> None:
    context.store_state(_UPDATE_SQUARES.name, limit_update_norm(context))


def translate_settings(config: Settings) -> Settings:
    """Translates `optim_bits` and `min_8bit_size` into our options, and leaves the other settings as they are."""
    settings = {key: value for key, value in config.items() if key not in ("optim_bits", "min_8bit_size")}
    if "optim_bits" in config:
        if config["optim_bits"] not in (8, 32):
            raise ValueError(f"optim_bits must be 8 or 32, not {config['optim_bits']!r}")
        settings.setdefault("state_format", "dynamic8" if config["optim_bits"] == 8 else "fp32")
    if "min_8bit_size" in config:
        settings["min_quantized_size"] = config["min_8bit_size"]
    return settings


def _get_attributes(args: Any) -> Settings:
    return {key: getattr(args, key) for key in _FROM_ARGS if hasattr(args, key)}


_LAYOUT_ALIASES: Aliases = {
    "optim_bits": lambda bits, _: translate_settings({"optim_bits": bits}),
    "min_8bit_size": "min_quantized_size",
    "is_paged": "paged",
}


class Arguments:
    """An optimizer's `args`. It reads the defaults, and an assignment holds for all groups, as in the original."""

    _optimizer: "Optimizer8bit"

    def __init__(self, optimizer: "Optimizer8bit") -> None:
        vars(self)["_optimizer"] = optimizer

    def __getattr__(self, name: str) -> Any:
        if name not in _FROM_ARGS:
            raise AttributeError(f"args has {', '.join(_FROM_ARGS)}, but no {name}")
        defaults = self._optimizer.defaults
        if name == "optim_bits":
            return 32 if defaults["state_format"] == "fp32" else 8
        return defaults["min_quantized_size" if name == "min_8bit_size" else name]

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)  # It raises for an unknown name.
        self._optimizer.args = SimpleNamespace(**{name: value})


class Optimizer8bit(IntegerStepAdapter):
    """The base of all these optimizers (Dettmers et al., arXiv 2110.02861).

    Besides the settings of its rule, each takes `optim_bits`, which is 8 or 32; `min_8bit_size`, below which a
    parameter keeps 32-bit state; and `args`, an object whose attributes replace such arguments. `is_paged`, where it is
    listed, keeps the state in pinned host memory.
    """

    option_specs: ClassVar[tuple[OptionSpec, ...]] = (
        replace(PERCENTILE_CLIPPING, state=(replace(NORM_HISTORY, key="gnorm_vec"),)),
        replace(MAX_UNORM, state=(_UPDATE_SQUARES,), after_rule=_limit_and_store_update_norm),
        OptionSpec("adam_w_mode", value_type=bool),
    )
    aliases = IntegerStepAdapter.aliases | _LAYOUT_ALIASES

    def _initialize(self, params: ParamsT, hyperparameters: Settings, options: Settings) -> None:
        """`hyperparameters` are all named arguments of a constructor. This moves those that are options."""
        named = {key: hyperparameters.pop(key) for key in _FROM_ARGS if key in hyperparameters}
        named["paged"] = hyperparameters.pop("is_paged", False)
        options = named | options | _get_attributes(hyperparameters.pop("args", None))
        if isinstance(hyperparameters["betas"], str):
            hyperparameters["betas"] = tuple(map(float, hyperparameters["betas"].strip("()[] ").split(",")))
        super().__init__(params, hyperparameters, **disable_master_weights(translate_settings(options)))

    @property
    def args(self) -> Any:
        """`optim_bits`, `min_8bit_size`, `max_unorm` and the like, as attributes."""
        return Arguments(self)

    @args.setter
    def args(self, args: Any) -> None:
        changes = translate_settings(convert_to_builtin(_get_attributes(args)))
        self.check_settings(self.defaults | changes, overshoot=math.inf)
        for settings in (self.defaults, *self.param_groups):
            settings.update(changes)

    @property
    def is_paged(self) -> bool:
        """Whether the state is in pinned host memory by default."""
        return bool(self.defaults["paged"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            for key in _LAYOUT_ALIASES:  # The optimizer decides how state is kept, not the checkpoint.
                group.pop(key, None)
        super().__setstate__(state)

    def _apply_overrides(self) -> None:
        for (group_index, index), config in get_param_overrides(self.param_groups).items():
            param, settings = (
                self.param_groups[group_index]["params"][index],
                translate_settings(convert_to_builtin(config)),
            )
            if not settings.items() <= self.param_overrides.get(param, {}).items():
                self.override(param, **settings)

    def prepare_backward(self) -> None:
        self._apply_overrides()

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        self._apply_overrides()
        return super().take_step(closure, gate)

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Loads a checkpoint. `move_to_device` has no effect: state always goes where the kernels need it."""
        self._apply_overrides()
        super().load_state_dict(state_dict)

    def export_state(self, param: Tensor, state: State) -> State:
        if is_dtensor(param):
            return {"block_order": encode_block_order(param)} | super().export_state(param, state)
        tensors = {key: value for key, value in state.items() if key != "step"}
        for spec in self.state_store.schema.find_encodings(state):
            if not state[spec.key].is_contiguous():  # Its kernels read row-major.
                live = spec.from_entries(state).to(param.device)
                row_major = Encoded(
                    spec.format,
                    live.data.contiguous(),
                    None if live.auxiliary_tensor is None else live.auxiliary_tensor.clone(),
                )
                convert_format(Encoded(FORMATS["fp32"], live.decode()), row_major)
                tensors |= spec.to_entries(row_major)
        return {"step": int(state["step"]), bitsandbytes.NESTED_KEY: tensors}
