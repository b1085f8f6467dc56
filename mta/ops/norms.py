"""L2 norms. Each op returns the norm of all tensors, with shape [1], and the per-tensor norms if requested, in fp32.

They set the overflow buffer if a norm is not finite in fp32.
"""

from torch import Tensor

from mta.kernel import Kernel
from mta.runtime.launch import Arguments
from mta.runtime.operands import Flag, Number, TensorLists
from mta.tracing import Proxy, report_nonfinite, sum_over_all

Norms = tuple[Tensor, Tensor]


def _compute_norms(x: Proxy, *, factor: Proxy, per_tensor: bool) -> tuple[Proxy, Proxy | None]:
    total = sum_over_all(x * x).sqrt() * abs(factor)
    report_nonfinite(total)
    return total, x.norm() * abs(factor) if per_tensor else None


_NORMS, _SKIPPABLE_NORMS = Kernel(_compute_norms), Kernel(_compute_norms, skip_on_overflow=True)


@Kernel
def _scale_with_norms(source: Proxy, target: Proxy, *, scale: Proxy, per_tensor: bool) -> tuple[Proxy, Proxy | None]:
    target.copy_(source * scale)
    return _compute_norms(source, factor=1, per_tensor=per_tensor)  # type: ignore[arg-type]


def _launch_norms(kernel: Kernel, flag: Flag, lists: TensorLists, scalars: Arguments, per_tensor: bool | None) -> Norms:
    total, tensor_norms = kernel.specialize(per_tensor=bool(per_tensor)).launch(flag, lists, scalars)
    return total.view(1), total.new_empty(0) if tensor_norms is None else tensor_norms


def multi_tensor_l2norm(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> Norms:
    """[x]: the norms of x."""
    return _launch_norms(_NORMS, overflow_buf, tensor_lists, {"factor": 1.0}, per_tensor)


def multi_tensor_l2norm_mp(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> Norms:
    """[x]. Reads nothing, and returns zeros, if the buffer is set."""
    return _launch_norms(_SKIPPABLE_NORMS, overflow_buf, tensor_lists, {"factor": 1.0}, per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, inv_scale: Number, per_tensor: bool | None = None
) -> Norms:
    """[x]: the norms of x * inv_scale. x is not changed."""
    return _launch_norms(_NORMS, overflow_buf, tensor_lists, {"factor": inv_scale}, per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, scale: Number, per_tensor: bool | None = None
) -> Norms:
    """[in, out]: out = in * scale. The norms are those of `in`."""
    return _launch_norms(_scale_with_norms, overflow_buf, tensor_lists, {"scale": scale}, per_tensor)
