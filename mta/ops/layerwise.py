"""Optimizer updates that depend on each tensor's norms. None of them changes the gradients."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mta.kernel import Kernel
from mta.ops.formulas import apply_update, compute_clip_factor
from mta.ops.rules import compute_lamb_update, compute_novograd_update, compute_trust_ratio
from mta.ops.update_arguments import check_step, finish_update, is_decoupled, pack_adam_arguments, pack_betas
from mta.runtime.operands import Flag, ListSpec, Number, TensorLists, make_master_source, make_source
from mta.runtime.tensors import check_supported
from mta.tracing import NEXT_VALUE_PREFIX, Proxy, get_current_tracer, report_nonfinite, sum_over_all

_LAMB_WITH_COPY = ListSpec(5, (make_source(0), make_master_source(1, 4), make_source(2), make_source(3)))


def _get_per_tensor_input(name: str) -> Proxy:
    return get_current_tracer().get_scalar_input(name, is_argument=True, per_tensor=True)


def _clip_grad(grad: Any, norm: Any, limit: Any, inv_scale: Any = 1) -> Any:
    """As in apex, a `limit` of 0 disables clipping."""
    return grad * (inv_scale * compute_clip_factor(norm, limit, eps=0).where(limit != 0, 1))


def _apply_trust_ratio(update: Any, param_norm: Any, update_norm: Any, weight_decay: Any, use_nvlamb: Any) -> Any:
    is_enabled = (use_nvlamb != 0) | (weight_decay != 0)
    return update * torch.where(is_enabled, compute_trust_ratio(param_norm, update_norm), 1)


def _lamb(
    g: Any, p: Any, m: Any, v: Any, *, lr: Any, beta1: Any, beta2: Any, eps: Any, step: Any, weight_decay: Any,
    inv_scale: Any, global_grad_norm: Any, max_grad_norm: Any, use_nvlamb: Any, decoupled: bool, bias_correction: bool,
    grad_averaging: bool,
) -> None:  # fmt: skip
    moments = {"exp_avg": m, "exp_avg_sq": v}
    state = SimpleNamespace(**moments, step=step)
    update = compute_lamb_update(
        _clip_grad(g, global_grad_norm, max_grad_norm, inv_scale), p, state, weight_decay, decoupled,
        betas=(beta1, beta2), eps=eps, bias_correction=bias_correction, grad_averaging=grad_averaging,
    )  # fmt: skip
    update_squares, param_squares = (update * update).sum(), (p * p).sum()
    report_nonfinite(torch.maximum(sum_over_all(update_squares), sum_over_all(param_squares)).sqrt())
    update = _apply_trust_ratio(update, param_squares.sqrt(), update_squares.sqrt(), weight_decay, use_nvlamb)
    finish_update(p, apply_update(p, update, lr), moments, state)


_LAMB, _SKIPPABLE_LAMB = Kernel(_lamb), Kernel(_lamb, skip_on_overflow=True)


@Kernel
def _lamb_stage1(
    g: Any, p: Any, m: Any, v: Any, u: Any, *, beta1: Any, beta2: Any, eps: Any, step: Any, global_grad_norm: Any,
    max_grad_norm: Any,
) -> None:  # fmt: skip
    state, decay = SimpleNamespace(exp_avg=m, exp_avg_sq=v, step=step), _get_per_tensor_input("per_tensor_decay")
    grad = _clip_grad(g, global_grad_norm, max_grad_norm)
    u.copy_(compute_lamb_update(grad, p, state, decay, True, betas=(beta1, beta2), eps=eps))
    get_current_tracer().mark_as_update(2)


@Kernel
def _lamb_stage2(p: Any, u: Any, *, lr: Any, weight_decay: Any, use_nvlamb: Any) -> None:
    norms = _get_per_tensor_input("per_tensor_param_norm"), _get_per_tensor_input("per_tensor_update_norm")
    p.copy_(apply_update(p, _apply_trust_ratio(u, *norms, weight_decay, use_nvlamb), lr))


@Kernel
def _novograd(
    g: Any, p: Any, m: Any, *, lr: Any, beta1: Any, beta2: Any, eps: Any, step: Any, weight_decay: Any, decoupled: bool,
    bias_correction: bool, grad_averaging: bool, norm_type: int,
) -> None:  # fmt: skip
    state = SimpleNamespace(exp_avg=m, grad_norm_avg=_get_per_tensor_input("grad_norms"), step=step)
    report_nonfinite(sum_over_all(g * g).sqrt())
    direction = compute_novograd_update(
        g, p, state, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, bias_correction=bias_correction,
        reg_inside_moment=not decoupled, grad_averaging=grad_averaging, norm_type=norm_type, init_zero=True,
    )  # fmt: skip
    finish_update(p, apply_update(p, direction, lr, weight_decay if decoupled else None), {"exp_avg": m}, state)
    get_current_tracer().store_argument(NEXT_VALUE_PREFIX + "grad_norms", state.grad_norm_avg, per_tensor=True)


def _parse_flags(mode: int, correction: int, averaging: int) -> dict[str, bool]:
    return {"decoupled": is_decoupled(mode), "bias_correction": bool(correction), "grad_averaging": bool(averaging)}


def multi_tensor_lamb(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, bias_correction: int, weight_decay: Number,
    grad_averaging: int, mode: int, global_grad_norm: Number, max_grad_norm: Number, use_nvlamb: bool | None = None,
) -> None:  # fmt: skip
    """[g, p, m, v]: LAMB, on g clipped to max_grad_norm (0: not clipped). Sets the buffer if a norm is not finite."""
    scalars = pack_adam_arguments(lr, beta1, beta2, eps, check_step(step), weight_decay, 1.0)
    scalars |= {"global_grad_norm": global_grad_norm, "max_grad_norm": max_grad_norm, "use_nvlamb": bool(use_nvlamb)}
    _LAMB.specialize(**_parse_flags(mode, bias_correction, grad_averaging)).launch(overflow_buf, tensor_lists, scalars)


def multi_tensor_lamb_mp(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, bias_correction: int, weight_decay: Number,
    grad_averaging: int, mode: int, global_grad_norm: Number, max_grad_norm: Number, use_nvlamb: bool | None,
    found_inf: Number, inv_scale: Number,
) -> None:  # fmt: skip
    """[g, p, m, v] or [g, p, m, v, a copy of fp32 p]: LAMB on g * inv_scale, with both norm arguments still scaled.

    Does nothing if the buffer is set, or if its own norms set it. As in apex, `found_inf` is not read.
    """
    scalars = pack_adam_arguments(lr, beta1, beta2, eps, check_step(step), weight_decay, inv_scale)
    scalars |= {"global_grad_norm": global_grad_norm, "max_grad_norm": max_grad_norm, "use_nvlamb": bool(use_nvlamb)}
    spec = _LAMB_WITH_COPY if len(tensor_lists) == 5 else None
    flags = _parse_flags(mode, bias_correction, grad_averaging)
    _SKIPPABLE_LAMB.specialize(spec, **flags).launch(overflow_buf, tensor_lists, scalars)


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    per_tensor_decay: Tensor, step: int, beta1: Number, beta2: Number, eps: Number, global_grad_norm: Number,
    max_grad_norm: Number,
) -> None:  # fmt: skip
    """[g, p, m, v, u]: advances m and v to step + 1, and writes LAMB's update to u. Ignores the buffer."""
    scalars = {"eps": eps, "per_tensor_decay": per_tensor_decay, "step": check_step(step, 0) + 1}
    scalars |= {"global_grad_norm": global_grad_norm, "max_grad_norm": max_grad_norm, **pack_betas(beta1, beta2)}
    _lamb_stage1.specialize().launch(None, tensor_lists, scalars)


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    per_tensor_param_norm: Tensor, per_tensor_update_norm: Tensor, lr: Number, weight_decay: Number,
    use_nvlamb: bool | None = None,
) -> None:  # fmt: skip
    """[p, u]: p -= lr * trust ratio * u. Ignores the buffer."""
    scalars = {"lr": lr, "weight_decay": weight_decay, "use_nvlamb": bool(use_nvlamb)}
    scalars |= {"per_tensor_param_norm": per_tensor_param_norm, "per_tensor_update_norm": per_tensor_update_norm}
    _lamb_stage2.specialize().launch(None, tensor_lists, scalars)


def multi_tensor_novograd(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists,
    grad_norms: Tensor, lr: Number, beta1: Number, beta2: Number, eps: Number, step: Number, bias_correction: int,
    weight_decay: Number, grad_averaging: int, mode: int, norm_type: int,
) -> None:  # fmt: skip
    """[g, p, m]: NovoGrad. Averages each gradient's norm (`norm_type` 0: its absmax) into `grad_norms`.

    Sets the buffer if a norm is not finite.
    """
    if not isinstance(grad_norms, Tensor) or grad_norms.dim() != 1:
        raise TypeError(f"grad_norms must be a 1-D tensor with one norm per gradient, not {grad_norms!r}")
    check_supported(grad_norms, "grad_norms")
    dense = grad_norms.contiguous()
    scalars = pack_adam_arguments(lr, beta1, beta2, eps, check_step(step), weight_decay, 1.0)
    scalars |= {"grad_norms": dense, NEXT_VALUE_PREFIX + "grad_norms": dense}
    flags = _parse_flags(mode, bias_correction, grad_averaging)
    _novograd.specialize(norm_type=0 if norm_type == 0 else 2, **flags).launch(overflow_buf, tensor_lists, scalars)
    if dense is not grad_norms:
        grad_norms.copy_(dense)
