"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.matrix.function import matrix_function
from fused_optim.matrix.symmetric import symmetric_matmul
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import StateKind

_MIN_EPS = torch.finfo(torch.float32).tiny  # With eps=0, a zero gradient would give 0 / 0.


def _get_rotated_shape(shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    """With merge_dims, adjacent dimensions merge while their product is at most max_precond_dim."""
    if not settings["merge_dims"]:
        return shape
    if settings["data_format"] == "channels_last" and len(shape) == 4:
        shape = shape[0], shape[3], shape[1], shape[2]
    merged = [1]
    for size in shape:
        if merged[-1] == 1 or merged[-1] * size <= settings["max_precond_dim"]:
            merged[-1] *= size
        else:
            merged.append(size)
    return tuple(merged)


def _get_factors_shape(shape: tuple[int, ...], settings: Settings) -> tuple[int]:
    return (sum(size**2 for size in _get_rotated_shape(shape, settings) if size <= settings["max_precond_dim"]),)


def _split_factors(flat: Tensor, sizes: dict[int, int]) -> dict[int, Tensor]:
    """Returns a view of shape (batch, size, size) for each preconditioned dimension."""
    parts = flat.split([size**2 for size in sizes.values()], 1) if sizes else ()
    return {dim: part.unflatten(1, (size, size)) for (dim, size), part in zip(sizes.items(), parts, strict=True)}


def _rotate(stack: Tensor, bases: dict[int, Tensor], *, inverse: bool = False) -> Tensor:
    for dim, basis in bases.items():
        basis, shape = basis.mT if inverse else basis, stack.shape
        if dim == stack.dim() - 1:
            stack = torch.bmm(stack.reshape(shape[0], -1, shape[dim]), basis).view(shape)
        else:
            moved = stack.movedim(dim, 1)
            stack = torch.bmm(basis.mT, moved.flatten(2)).view(moved.shape).movedim(1, dim)
    return stack


def orthonormalize_by_cholesky(stack: Tensor) -> Tensor:
    """Returns the Q of each matrix's QR decomposition, up to the signs of its columns.

    On a GPU, two batched rounds of Cholesky QR are faster than Householder QR. They are as accurate if the first round
    leaves the columns nearly orthonormal. Any other matrix, such as a singular one, gets Householder QR.
    """
    result, is_valid = stack / stack.abs().amax(1, keepdim=True), stack.new_ones(len(stack), dtype=torch.bool)
    for _ in range(2):
        gram = symmetric_matmul(result.mT, result)
        upper, error_codes = torch.linalg.cholesky_ex(gram, upper=True)
        result = torch.linalg.solve_triangular(upper, result, upper=True, left=False)
        is_valid &= error_codes == 0
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    invalid_indices = (~(is_valid & (torch.linalg.matrix_norm(gram) < 0.5))).nonzero()[:, 0]
    result[invalid_indices] = torch.linalg.qr(stack[invalid_indices]).Q
    return result


def _refresh_bases(factors: dict[int, Tensor], bases: dict[int, Tensor], exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    """One round of power iteration. `exp_avg` is rotated into the new bases, and `exp_avg_sq` is only permuted."""
    unrotated = _rotate(exp_avg, bases, inverse=True)
    for dim, basis in bases.items():
        product = torch.bmm(basis.mT, factors[dim])  # Transposed, which is the memory layout that LAPACK takes.
        order = torch.linalg.vecdot(basis.mT, product).argsort(descending=True, stable=True)
        batch_indices = torch.arange(len(order), device=order.device)[:, None]
        moved = exp_avg_sq.movedim(dim, 1)
        moved.copy_(moved[batch_indices, order])
        product = product[batch_indices, order].mT
        basis.copy_(orthonormalize_by_cholesky(product) if product.is_cuda else torch.linalg.qr(product).Q)
    exp_avg.copy_(_rotate(unrotated, bases))


@matrix_function
def _precondition(
    grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, flat_factors: Tensor, flat_bases: Tensor, *, step: float,
    betas: tuple[float, float], shampoo_beta: float, eps: float, frequency: int, max_size: int, is_channels_last: bool,
) -> Tensor:  # fmt: skip
    """Returns the direction without bias correction, and updates the state in place. `step` counts from 0."""
    is_permuted = is_channels_last and grad.dim() == 5
    permuted = grad.movedim(4, 2) if is_permuted else grad
    grad = permuted.reshape(exp_avg.shape)
    sizes = {dim: size for dim, size in enumerate(grad.shape) if dim and size <= max_size}
    factors, bases = _split_factors(flat_factors, sizes), _split_factors(flat_bases, sizes)
    for dim, factor in factors.items():
        rows = grad.movedim(dim, 1).reshape(len(grad), sizes[dim], -1)
        factor.lerp_(symmetric_matmul(rows, rows.mT), 1 - (shampoo_beta if shampoo_beta >= 0 else betas[1]))
        if step == 0:  # eigh raises for non-finite values, and in fp32 also for some singular matrices.
            bases[dim].copy_(torch.linalg.eigh(factor.nan_to_num(0).double()).eigenvectors.flip(2))
    if step == 0:
        direction = torch.zeros_like(grad)
    else:
        rotated = _rotate(grad, bases)
        exp_avg.lerp_(rotated, 1 - betas[0])
        exp_avg_sq.mul_(betas[1]).addcmul_(rotated, rotated, value=1 - betas[1])
        denominator = torch.sqrt(exp_avg_sq, out=rotated).add_(max(eps, _MIN_EPS))
        direction = _rotate(torch.div(exp_avg, denominator, out=rotated), bases, inverse=True)
        if step % frequency == 0:
            _refresh_bases(factors, bases, exp_avg, exp_avg_sq)
    direction = direction.reshape(permuted.shape)
    return direction.movedim(2, 4) if is_permuted else direction


class FusedSOAP(FusedOptimizer):
    """SOAP (Vyas et al., arXiv 2409.11321), with the constructor of the authors' implementation.

    The first step only computes the preconditioners, and changes no weight.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        shampoo_beta: The decay rate of the preconditioner's factors. If negative, it is `betas[1]`.
        eps: Added to the root of the second moment, before bias correction.
        weight_decay: After its update, the weight is multiplied by 1 - lr * weight_decay.
        precondition_frequency: The number of steps between refreshes of the eigenbases.
        max_precond_dim: A larger dimension is not preconditioned.
        merge_dims: Whether adjacent dimensions merge while their product is at most `max_precond_dim`.
        precondition_1d: Whether vectors are preconditioned. Otherwise they take Adam's steps.
        normalize_grads: Whether each tensor's direction is divided by its root mean square.
        data_format: "channels_first", or "channels_last" if `merge_dims` is to take 4-D shapes as (N, H, W, C).
        correct_bias: Whether to correct the moments' bias toward zero.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.ones(2, 2)
        >>> optimizer = FusedSOAP([weight], lr=0.1, weight_decay=0)
        >>> weight.grad = torch.tensor([[5.0, 0.0], [0.0, -0.5]])
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> weight.diagonal()
        tensor([0.9000, 1.1000])
    """

    state_kinds = {
        "exp_avg": "signed",
        "exp_avg_sq": "positive",
        "rotated_exp_avg": StateKind("signed", shape=_get_rotated_shape),
        "rotated_exp_avg_sq": StateKind("positive", shape=_get_rotated_shape),
        "factors": StateKind("matrix", shape=_get_factors_shape),
        "bases": StateKind("matrix", shape=_get_factors_shape, restarts_count=True),
    }
    option_specs = (
        OptionSpec("shampoo_beta", interval="(-inf, 1)"),
        OptionSpec("precondition_frequency", value_type=int, interval="[1, inf)"),
        OptionSpec("max_precond_dim", value_type=int, interval="[0, inf)"),
    )

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, lr: Any = 3e-3, betas: Any = (0.95, 0.95), shampoo_beta: Any = -1.0,
        eps: Any = 1e-8, weight_decay: Any = 0.01, precondition_frequency: Any = 10, max_precond_dim: Any = 10000,
        merge_dims: bool = False, precondition_1d: bool = False, normalize_grads: bool = False,
        data_format: str = "channels_first", correct_bias: bool = True,
    ) -> Any:  # fmt: skip
        """Algorithm 3 of the paper, with the first moment in the rotated basis too."""
        step = state.step - 1
        if precondition_1d or grad.dim() >= 2:
            direction = _precondition(
                grad, state.rotated_exp_avg, state.rotated_exp_avg_sq, state.factors, state.bases, step=step,
                betas=betas, shampoo_beta=shampoo_beta, eps=eps, frequency=precondition_frequency,
                max_size=max_precond_dim, is_channels_last=merge_dims and data_format == "channels_last",
            )  # fmt: skip
        else:
            grad = torch.where(step > 0, grad, 0)
            state.exp_avg.lerp_(grad, 1 - betas[0])
            state.exp_avg_sq.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
            direction = state.exp_avg / (state.exp_avg_sq.sqrt() + max(eps, _MIN_EPS))
        if normalize_grads:
            direction = direction / (direction.square().mean().sqrt() + 1e-30)
        scale = (1 - betas[1] ** step) ** 0.5 / (1 - betas[0] ** step) if correct_bias else 1
        return torch.where(step > 0, scale * (1 - lr * weight_decay) * direction + weight_decay * param, 0)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: Betas = (0.95, 0.95),
        shampoo_beta: float = -1.0,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        data_format: str = "channels_first",
        correct_bias: bool = True,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        if (data_format := settings["data_format"]) not in ("channels_first", "channels_last"):
            raise ValueError(f'data_format must be "channels_first" or "channels_last", not {data_format!r}')
        return settings

    @staticmethod
    def get_matrix_shape(shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
        return shape or (1,)
