"""transformer_engine.pytorch.optimizers, as megatron-core uses it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.compat.apex import optimizers as apex
from fused_optim.compat.apex.optimizers import FusedSGD
from fused_optim.distributed.dtensors import get_local_shard, wrap_as_dtensor
from fused_optim.groups import Group, Settings, iter_params
from fused_optim.optimizer import Closure
from fused_optim.options.registry import Betas
from fused_optim.state import masters
from fused_optim.state.moment_tensor import MomentTensor
from fused_optim.state.param_registry import ParamInfo
from fused_optim.state.parsing import cast_to_integers
from fused_optim.state.schema import StateNaming, StateSchema
from fused_optim.state.spec import MASTER_KEYS, MASTERS, State
from mta import MultiTensorApply, multi_tensor_applier
from mta.formats.encoded import Encoded
from mta.ops import multi_tensor_l2norm, multi_tensor_scale, multi_tensor_scale_tensor, multi_tensor_unscale_l2norm
from mta.runtime.copy_on_write import materialize
from mta.runtime.tensors import unwrap_tensor

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "MultiTensorApply",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_unscale_l2norm",
]

_MASTER, _SAVED_MASTER = "master_param", "saved_master"
_STATE_FORMATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.uint8: "fp8_e4m3"}


@dataclass
class _SavedMaster:
    """A loaded master that differs from its weight. As in the original, the next step continues from it."""

    values: Tensor
    """This rank's part, on the CPU."""


class _EngineNaming(StateNaming):
    master_key = _MASTER

    def add_entries(self, entries: State, param_info: ParamInfo, schema: StateSchema) -> None:
        """With master weights, an fp32 weight is its own master."""
        has_masters = any(spec.kind.is_master for spec in param_info.layout.by_class[torch.float16, False])
        if has_masters and MASTER_KEYS.isdisjoint(entries):
            entries[MASTERS[torch.float16].key] = unwrap_tensor(param_info.param, param_info.label).detach()


class FusedAdam(apex.FusedAdam):
    """Transformer Engine's Adam (Kingma and Ba, arXiv 1412.6980), with moments in fewer bits.

    It takes the arguments of `fused_optim.FusedAdam` in the original's order, with `master_weights` off, and these:

    Args:
        master_weight_dtype: float32 or float16. Masters have the precision of float32 with either.
        exp_avg_dtype, exp_avg_sq_dtype: float32, float16, bfloat16, or uint8 for FP8.
        use_decoupled_grad: Whether gradients are in the attribute `decoupled_grad`, where they may have any dtype.
        store_param_remainders: Whether checkpoints and `get_unscaled_state` give the master of a bf16 parameter as
            its low 16 bits. In memory it always has that form.
    """

    state_naming = _EngineNaming()
    counter_keys = (*apex.FusedAdam.counter_keys, _SAVED_MASTER)

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, amsgrad: bool = False, *, bias_correction: bool = True, adam_w_mode: bool = True,
        capturable: bool = False, master_weights: bool = False, master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32, exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False, store_param_remainders: bool = False, set_grad_none: bool | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        if master_weights and master_weight_dtype not in (torch.float32, torch.float16):
            raise RuntimeError(f"master_weight_dtype must be float32 or float16, not {master_weight_dtype}")
        dtypes = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}
        for name, dtype in dtypes.items():
            if dtype not in _STATE_FORMATS:
                raise RuntimeError(f"{name}_dtype must be float32, float16, bfloat16 or uint8, not {dtype}")
        if (formats := tuple(_STATE_FORMATS[dtype] for dtype in dtypes.values())) != ("fp32", "fp32"):
            if "state_format" in options:
                raise ValueError("give either state_format, or exp_avg_dtype and exp_avg_sq_dtype")
            options["state_format"] = (*formats, formats[1]) if amsgrad else formats
        self.name_to_dtype_map = dtypes | {_MASTER: master_weight_dtype}
        self.use_decoupled_grad = use_decoupled_grad
        self.store_param_remainders = store_param_remainders and master_weights and master_weight_dtype == torch.float32
        drops_grads = set_grad_none is None or set_grad_none
        super().__init__(
            params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad, drops_grads, capturable,
            master_weights, **options,
        )  # fmt: skip

    def __getstate__(self) -> dict[str, Any]:
        own = ("name_to_dtype_map", "use_decoupled_grad", "store_param_remainders")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    # The step

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.use_decoupled_grad:
            return super().zero_grad(set_to_none)
        for param in iter_params(self.param_groups):
            if self.set_grad_none if set_to_none is None else set_to_none:
                param.decoupled_grad = None  # type: ignore[attr-defined]
            elif (grad := getattr(param, "decoupled_grad", None)) is not None:
                grad.zero_()

    def prepare_backward(self) -> None:
        for param, counters in () if self.step_executor.has_stepped else self.step_counters.items():
            if saved := counters.get(_SAVED_MASTER):
                values = wrap_as_dtensor(saved.values.to(param.device), param)
                masters.set_weight(self.state_store, self.roster.find_params(param)[0], values)
                del counters[_SAVED_MASTER]

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        self.prepare_backward()
        if not self.use_decoupled_grad:
            return super().take_step(closure, gate)
        with torch.enable_grad():
            loss = closure() if closure else None
        with _use_decoupled_grads(list(iter_params(self.param_groups))):
            super().take_step(None, gate)
        return loss

    # Single states

    def load_fp32_weights(self, values: Iterable[Tensor], params: Iterable[Tensor] | None = None) -> None:
        params = [info.param for info in self.roster.find_params(params)]
        super().load_fp32_weights(values, params)
        for param in params:
            self._discard_saved_master(param)

    def _discard_saved_master(self, param: Tensor) -> None:
        self.step_counters.get(param, {}).pop(_SAVED_MASTER, None)

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Gives the parameter moments of zeros, and a master that equals it. The second argument has no effect."""
        infos = self.roster.find_params(param)
        # With moments that it has not made, the base class takes the count from the group, as the original does.
        self.state[param] = {"exp_avg": torch.zeros_like(unwrap_tensor(param, "param"), dtype=torch.float32)}
        self.state_store.ensure_state(infos)
        self._discard_saved_master(param)

    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Tensor:
        """Returns this rank's part of "exp_avg", "exp_avg_sq" or "master_param", in fp32. A remainder is int16.

        An fp32 moment and a remainder are the live tensors, and so is a bf16 moment with `skip_unscale`.
        """
        stored = self.state.get(param, {})[state_name]
        if state_name == _MASTER and not self._exposes_remainder(param):
            if saved := self.step_counters.get(param, {}).get(_SAVED_MASTER):
                return saved.values.to(param.device, copy=True)
            return unwrap_tensor(param.detach() if param.itemsize == 4 else self.fp32_weights([param])[0], "param")
        if isinstance(stored, MomentTensor):
            return stored.decode()
        return stored.float() if stored.dtype == torch.bfloat16 and not skip_unscale else stored

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Takes what `get_unscaled_state` gives, and does not change it. An fp32 master also sets a 16-bit weight."""
        if state_name == "padding":  # megatron-core 0.16 passes this flag of its own along with the tensors.
            return
        shape, is_remainder = (
            unwrap_tensor(param, "param").shape,
            state_name == _MASTER and self._exposes_remainder(param),
        )
        if state_name not in self.name_to_dtype_map and state_name not in self.state.get(param, {}):
            raise KeyError(f"a parameter has no state named {state_name!r}")
        if state_name == _MASTER and not self.master_weights:
            raise KeyError(f"a parameter has no {_MASTER!r} without master_weights=True")
        values = unwrap_tensor(unscaled_state, state_name).detach()
        if values.shape != shape:
            raise ValueError(f"{state_name} has shape {tuple(values.shape)}; expected {tuple(shape)}")
        if is_remainder:  # Megatron sends remainders between ranks in fp32 buffers.
            values = cast_to_integers(values, torch.int16, f"{state_name} (with store_param_remainders)")
        elif not values.is_floating_point():
            raise TypeError(f"{state_name} has dtype {values.dtype}; expected torch.float32")
        if not self.state.get(param):
            self.initialize_state(param)
        if state_name != _MASTER or is_remainder:
            materialize(self.state[param][state_name]).copy_(values)
            if is_remainder:
                self._discard_saved_master(param)
        elif param.itemsize == 2:  # The original saves a master for an fp32 weight too, but never updates it.
            self.load_fp32_weights([wrap_as_dtensor(values, param)], [param])

    def _exposes_remainder(self, param: Tensor) -> bool:
        return self.store_param_remainders and param.dtype == torch.bfloat16

    # Checkpoints

    def export_state(self, param: Tensor, state: State) -> State:
        """As in the original, moments of the dtypes that it has are saved in fp32."""
        schema, plain = self.state_store.schema, {key: value for key, value in state.items() if key not in MASTER_KEYS}
        for spec in schema.find_encodings(state):
            if spec.kind.sign and any(spec == schema.encode(spec, name, True) for name in _STATE_FORMATS.values()):
                encoded = Encoded(spec.format, *map(plain.pop, spec.keys))
                plain |= schema.specs[spec.name].decode_to_entries(encoded, param.device)
        saved = super().export_state(param, plain)
        is_own_master = param.dtype == torch.float32 and _MASTER in self.state.get(param, ())
        if MASTER_KEYS.isdisjoint(state) and not is_own_master:
            return saved
        return saved | {_MASTER: wrap_as_dtensor(self.get_unscaled_state(param, _MASTER), param)}

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        saved = super().export_checkpoint(packed)
        for state in saved["state"].values():
            state.pop(_SAVED_MASTER, None)
        return saved

    def complete_saved_state(self, saved: State, group: Group, param: Tensor) -> State:
        """Megatron first loads uninitialized tensors in the configured dtypes, so this never writes to the weight."""
        saved = dict(saved)
        for name in ("exp_avg", "exp_avg_sq"):
            if getattr(saved.get(name), "dtype", None) == torch.uint8:
                saved[name] = saved[name].float()
        master = saved.pop(_MASTER, None)
        if master is not None and param.dtype == torch.bfloat16:
            saved[MASTERS[param.dtype].key] = (
                _extract_remainder(master, param) if master.is_floating_point() else master
            )
        elif master is not None and param.dtype == torch.float16:
            saved[MASTERS[param.dtype].key] = master
        if master is not None and master.dtype == torch.float32 and param.dtype in MASTERS and self.master_weights:
            values, weight = get_local_shard(master, param), unwrap_tensor(param, "param").detach()
            if values.shape == weight.shape and _differs_from_weight(values.to(weight.device), weight):
                saved[_SAVED_MASTER] = _SavedMaster(values.to("cpu", copy=True))
        return saved


@contextmanager
def _use_decoupled_grads(params: list[Any]) -> Iterator[None]:
    with ExitStack() as cleanup:
        for param in params:
            grad = getattr(param, "decoupled_grad", None)
            cleanup.callback(setattr, param, "grad", param.grad)
            if grad is not None and grad.dtype != param.dtype:
                cleanup.callback(setattr, param, "grad_dtype", param.grad_dtype)
                cleanup.callback(setattr, param, "grad", None)
                param.grad_dtype = None
            param.grad = grad
        yield


def _differs_from_weight(master: Tensor, weight: Tensor) -> bool:
    """Whether a finite master is closer to another 16-bit number. A tie may have been rounded either way."""
    is_farther = (master - weight).abs() > (master - master.to(weight.dtype)).abs()
    return bool((is_farther | weight.isnan()).any() and master.isfinite().all())


def _extract_remainder(master: Tensor, param: Tensor) -> Tensor:
    """Returns the low 16 bits. They match this master's weight, whether that is loaded before or after."""
    bits, weight = unwrap_tensor(master, _MASTER).float().view(torch.int32), unwrap_tensor(param, "param").detach()
    remainder = bits.to(torch.int16)
    if bits.shape == weight.shape:
        # We round a tie away from zero. If the weight has it rounded the other way, the nearest remainder is this one.
        is_other_tie = bits - weight.to(bits.device, torch.float32).view(torch.int32) == 2**15
        return wrap_as_dtensor(remainder.masked_fill(is_other_tie, 2**15 - 1), param)
    return remainder
