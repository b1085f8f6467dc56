"""Optimizer updates that need one pass. g is the gradient, p the parameter, and m, v and h are moments."""

from types import SimpleNamespace
from typing import Any

import torch

from mta.kernel import Kernel, Specialization
from mta.ops.formulas import add_l2_decay, apply_update
from mta.ops.quantized import QuantizedLists, launch_quantized
from mta.ops.rules import compute_adagrad_update, compute_adam_update, compute_lion_update, compute_sgd_update
from mta.ops.update_arguments import check_step, finish_update, is_decoupled, pack_adam_arguments, pack_betas
from mta.runtime.operands import Flag, ListSpec, Number, TensorLists, make_master_source, make_source

_ADAM_WITH_MASTER = ListSpec(5, (make_source(0), make_master_source(4, 1), make_source(2), make_source(3)))
_SGD_LISTS = ListSpec(3, (make_source(0), make_source(1), make_source(2)))
_SGD_WITH_COPY = ListSpec(4, (make_source(0), make_master_source(1, 3), make_source(2)))


def _take_step(
    rule: Any, grad: Any, param: Any, moments: dict[str, Any], step: Any, lr: Any, weight_decay: Any, decoupled: bool,
    **settings: Any,
) -> None:  # fmt: skip
    """Applies `rule` and weight decay as the optimizer classes do, to operands that the caller owns."""
    state = SimpleNamespace(**moments, step=step)
    direction = rule(grad if decoupled else add_l2_decay(grad, param, weight_decay), param, state, **settings)
    finish_update(param, apply_update(param, direction, lr, weight_decay if decoupled else None), moments, state)


def _adam(
    g: Any, p: Any, m: Any, v: Any, *, lr: Any, beta1: Any, beta2: Any, eps: Any, step: Any, weight_decay: Any,
    inv_scale: Any, div_scale: Any, decoupled: bool, bias_correction: bool, unscales_in_place: bool,
) -> None:  # fmt: skip
    grad = g * (inv_scale / torch.where(div_scale > 0, div_scale, 1))
    _take_step(
        compute_adam_update, grad, p, {"exp_avg": m, "exp_avg_sq": v}, step, lr, weight_decay, decoupled,
        betas=(beta1, beta2), eps=eps, bias_correction=bias_correction,
    )  # fmt: skip
    if unscales_in_place:
        g.copy_(grad)


def _lion(
    g: Any, p: Any, m: Any, *, lr: Any, beta1: Any, beta2: Any, step: Any, weight_decay: Any, inv_scale: Any
) -> None:
    grad = g * inv_scale
    _take_step(compute_lion_update, grad, p, {"exp_avg": m}, step, lr, weight_decay, True, betas=(beta1, beta2))


def _sgd(
    g: Any, p: Any, m: Any, *, lr: Any, momentum: Any, dampening: Any, step: Any, weight_decay: Any, scale: Any,
    decoupled: bool, nesterov: bool, has_momentum: bool,
) -> None:  # fmt: skip
    moments = {"momentum_buffer": m} if has_momentum else {}
    settings = {"momentum": momentum if has_momentum else 0, "dampening": dampening, "nesterov": nesterov}
    _take_step(compute_sgd_update, g * scale, p, moments, step, lr, weight_decay, decoupled, **settings)


def _adagrad(g: Any, p: Any, h: Any, *, lr: Any, eps: Any, weight_decay: Any, decoupled: bool) -> None:
    _take_step(compute_adagrad_update, g, p, {"sum": h}, 1, lr, weight_decay, decoupled, eps=eps)


# An op that ignores the overflow buffer passes None for it.
_ADAM, _LION, _SGD, _ADAGRAD = (Kernel(body, skip_on_overflow=True) for body in (_adam, _lion, _sgd, _adagrad))


def _specialize_adam(spec: ListSpec | None, mode: int, bias_correction: int, unscales_in_place: bool) -> Specialization:
    return _ADAM.specialize(
        spec, decoupled=is_decoupled(mode), bias_correction=bool(bias_correction), unscales_in_place=unscales_in_place
    )


def multi_tensor_adam(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, mode: int, bias_correction: int,
    weight_decay: Number, div_scale: Number = -1,
) -> None:  # fmt: skip
    """[g, p, m, v]: Adam (mode 0) or AdamW (1), on g / div_scale if that is positive. Ignores the buffer."""
    check_step(step, bool(bias_correction))
    scalars = pack_adam_arguments(lr, beta1, beta2, eps, step, weight_decay, 1.0, div_scale)
    _specialize_adam(None, mode, bias_correction, unscales_in_place=False).launch(None, tensor_lists, scalars)


def multi_tensor_adam_capturable(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, mode: int, bias_correction: int,
    weight_decay: Number, inv_scale: Number,
) -> None:  # fmt: skip
    """[g, p, m, v]: Adam on g * inv_scale, which is also stored in g. Does nothing if the buffer is set."""
    scalars = pack_adam_arguments(lr, beta1, beta2, eps, check_step(step), weight_decay, inv_scale)
    _specialize_adam(None, mode, bias_correction, unscales_in_place=True).launch(overflow_buf, tensor_lists, scalars)


def multi_tensor_adam_capturable_master(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, mode: int, bias_correction: int,
    weight_decay: Number, inv_scale: Number,
) -> None:  # fmt: skip
    """[g, p, m, v, master]: `multi_tensor_adam_capturable` on the fp32 master, which is then rounded into p."""
    scalars = pack_adam_arguments(lr, beta1, beta2, eps, check_step(step), weight_decay, inv_scale)
    specialization = _specialize_adam(_ADAM_WITH_MASTER, mode, bias_correction, unscales_in_place=True)
    specialization.launch(overflow_buf, tensor_lists, scalars)


def multi_tensor_lion(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, step: Number, weight_decay: Number,
) -> None:  # fmt: skip
    """[g, p, m]: Lion, in DeepSpeed's argument order. Ignores the buffer and the step."""
    scalars = {"lr": lr, "step": 1.0, "weight_decay": weight_decay, "inv_scale": 1.0, **pack_betas(beta1, beta2)}
    _LION.specialize().launch(None, tensor_lists, scalars)


def multi_tensor_sgd(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    weight_decay: Number, momentum: Number, dampening: Number, lr: Number, nesterov: bool, first_run: bool,
    wd_after_momentum: bool, scale: Number,
) -> None:  # fmt: skip
    """[g, p, m] or [g, p, m, a copy of fp32 p]: SGD on g * scale. Does nothing if the buffer is set."""
    spec, has_momentum = _SGD_WITH_COPY if len(tensor_lists) == 4 else _SGD_LISTS, bool(momentum != 0)
    if not has_momentum:  # The buffers are then neither checked nor read.
        spec = spec._replace(operands=spec.operands[:2])
    scalars = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "scale": scale}
    scalars["step"] = 1.0 if first_run else 2.0
    flags = {"decoupled": bool(wd_after_momentum), "nesterov": bool(nesterov), "has_momentum": has_momentum}
    _SGD.specialize(spec, **flags).launch(overflow_buf, tensor_lists, scalars)


def multi_tensor_adagrad(
    chunk_size: int,
    overflow_buf: Flag,
    tensor_lists: TensorLists,
    lr: Number,
    eps: Number,
    mode: int,
    weight_decay: Number,
) -> None:
    """[g, p, h]: Adagrad, with decay in the gradient (mode 0) or decoupled (1). Ignores the buffer."""
    scalars = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    _ADAGRAD.specialize(decoupled=is_decoupled(mode)).launch(None, tensor_lists, scalars)


def multi_tensor_adam_quantized(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, mode: int, bias_correction: int,
    weight_decay: Number, inv_scale: Number = 1,
) -> None:  # fmt: skip
    """[g, p, m codes, v codes, m scales, v scales]: Adam on g * inv_scale. Does nothing if the buffer is set."""
    launch_quantized(
        _ADAM, (0, 1, QuantizedLists(2, 4, False), QuantizedLists(3, 5, True)), overflow_buf, tensor_lists,
        pack_adam_arguments(lr, beta1, beta2, eps, check_step(step), weight_decay, inv_scale),
        decoupled=is_decoupled(mode), bias_correction=bool(bias_correction), unscales_in_place=False,
    )  # fmt: skip


def multi_tensor_lion_quantized(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, step: Number, weight_decay: Number, inv_scale: Number = 1,
) -> None:  # fmt: skip
    """[g, p, m codes, m scales]: Lion on g * inv_scale. Does nothing if the buffer is set.

    `step` must increase with each call, because it seeds the stochastic rounding.
    """
    scalars = {"lr": lr, "step": check_step(step), "weight_decay": weight_decay, "inv_scale": inv_scale}
    scalars |= pack_betas(beta1, beta2)
    launch_quantized(_LION, (0, 1, QuantizedLists(2, 3, False)), overflow_buf, tensor_lists, scalars)
