"""Muon, with AdamW for the parameters that are not its matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Group, Settings, split_by_overrides
from fused_optim.matrix import orthogonalization
from fused_optim.optimizer import Closure, FusedOptimizer
from fused_optim.optimizers.adam import FusedAdam
from fused_optim.optimizers.muon_groups import ADAMW_EPS, DefaultLR
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.options.spec import OptionSpec, convert_to_builtin
from mta.ops.formulas import clamp_eps

# Far below the norm of any useful gradient. It is a number and not None, so that torch's Muon can load the groups.
_DEFAULT_EPS = 1e-35
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def _compute_norm(values: Any, dims: dict[str, Any]) -> Any:
    return values.square().sum(**dims).sqrt().clamp(min=clamp_eps(0))


def _normalize_rows(update: Any, state: Any, beta: Any, is_transposed: bool) -> Any:
    if is_transposed:
        average, input_dim, output_dim = state.second_momentum_buffer_transposed, -2, -1
    else:
        average, input_dim, output_dim = state.second_momentum_buffer, -1, -2
    squares = update.square().mean(input_dim, keepdim=True)
    scale = 1 / (average.lerp_(squares, 1 - beta).sqrt() + 1e-10)
    scaled_squares = (squares * scale * scale).sum(output_dim, keepdim=True).clamp(min=clamp_eps(0))
    return update * (scale * (squares.sum(output_dim, keepdim=True) / scaled_squares).sqrt())


class FusedMuon(FusedOptimizer):
    """Muon (Jordan et al., kellerjordan.github.io/posts/muon), with torch.optim.Muon's constructor and checkpoints.

    A group with `use_muon=False` takes AdamW steps, under the same clipping and skipping. `muon_groups` makes the usual
    groups, and docs/muon.md has the details.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        weight_decay: It is decoupled, and uses lr as it is before `adjust_lr_fn`.
        momentum: The decay rate of the average of the gradients.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The (a, b, c) of the Newton-Schulz iteration, a list with those of each iteration, or
            "polar_express". The last of a list repeats.
        eps: The minimum norm by which a matrix is divided, or AdamW's eps. AdamW takes 1e-8 in place of the default.
        ns_steps: The number of iterations.
        adjust_lr_fn: How a matrix's shape scales its update: "original" (or None), "match_rms_adamw" or
            "spectral_unclamped".
        use_muon: False for AdamW.
        betas: Those of AdamW.
        as_matrices: "stack" if the last two dimensions are the matrices, or "flatten" if all after the first form a
            row. A parameter of three dimensions needs it; those of more are flattened by default. For a weight
            that is stored as (in, out), use "stack_transposed" or "flatten_transposed".
        row_splits: For fused weights: a number of equal blocks of rows, or the rows of each. Each counts as a matrix.
        normuon: Whether to normalize the rows of the update, as NorMuon does (Li et al., arXiv 2510.05491).
        normuon_beta: The decay rate of the average of each row's mean square.
        hyperball: Whether each matrix keeps its Frobenius norm, and moves by lr times that norm. It gets no decay.
        ns_dtype: "bf16", "fp16" or "fp32" for the products. By default it is bf16 where that is faster.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.zeros(2, 2)
        >>> optimizer = FusedMuon([weight], lr=0.1, ns_coefficients="polar_express", ns_steps=8)
        >>> weight.grad = torch.tensor([[5.0, 0.0], [0.0, -0.5]])
        >>> optimizer.step()
        >>> weight.diagonal()
        tensor([-0.1000,  0.1000])
    """

    state_kinds = {
        "momentum_buffer": "signed",
        "exp_avg": "signed",
        "exp_avg_sq": "positive",
        "second_momentum_buffer": "row",
        "second_momentum_buffer_transposed": "column",
    }
    option_specs = (OptionSpec("normuon_beta", interval="[0, 1)"),)

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, momentum: Any = 0.95, nesterov: bool = True, use_muon: bool = True,
        betas: Any = (0.9, 0.95), eps: Any = _DEFAULT_EPS, normuon: bool = False, normuon_beta: Any = 0.95,
        ns_coefficients: Any = None, ns_steps: Any = 5, ns_dtype: str | None = None,
        adjust_lr_fn: str | None = None, as_matrices: str | None = None, row_splits: Any = None,
        hyperball: bool = False, lr: Any = 1e-3,
    ) -> Any:  # fmt: skip
        """Orthogonalizes the momentum. NorMuon then normalizes its rows, and Hyperball the update and the weight."""
        if not use_muon:
            return FusedAdam.rule(grad, param, state, betas=betas, eps=eps)
        state.momentum_buffer.lerp_(grad, 1 - momentum)
        is_transposed = as_matrices in orthogonalization.TRANSPOSED_MODES
        orthogonalize = (
            orthogonalization.orthogonalize if row_splits is None else orthogonalization.orthogonalize_blocks
        )
        update = orthogonalize(
            grad.lerp(state.momentum_buffer, momentum) if nesterov else state.momentum_buffer,
            coefficients=ns_coefficients or _COEFFICIENTS, steps=ns_steps, eps=eps, dtype=ns_dtype,
            adjust_lr_fn=adjust_lr_fn, row_splits=row_splits, is_transposed=is_transposed,
        )  # fmt: skip
        if grad.dim() < 2:  # get_matrix_shape rejects a vector.
            return update
        if normuon:
            update = _normalize_rows(update, state, normuon_beta, is_transposed)
        if not hyperball:
            return update
        dims = {"dim": (-2, -1), "keepdim": True} if as_matrices in orthogonalization.STACKED_MODES else {}
        radius = param.square().sum(**dims).sqrt()
        # A weight of zeros has no sphere to stay on, so its first step is an ordinary one.
        moved = param - lr * torch.where(radius > 0, radius / _compute_norm(update, dims), 1) * update
        param.copy_(moved * torch.where(radius > 0, radius / _compute_norm(moved, dims), 1))
        return None

    _default_betas: Betas = (0.9, 0.95)
    """Not in `defaults`, because a scheduler that finds "betas" there cycles it instead of "momentum"."""
    _applied_momenta: dict[int, Any] = {}
    """By group index: the last cycled momentum that `betas` is up to date with."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = _COEFFICIENTS,
        eps: float = _DEFAULT_EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        betas: Betas = (0.9, 0.95),
        as_matrices: str | None = None,
        row_splits: int | Sequence[int] | None = None,
        normuon: bool = False,
        normuon_beta: float = 0.95,
        hyperball: bool = False,
        ns_dtype: str | None = None,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("_default_betas", "_applied_momenta")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "defaults" not in state:  # A checkpoint has been loaded, and its `betas` are up to date.
            self._applied_momenta = self._get_cycled_momenta()

    def rule_settings(self, settings: Settings) -> Settings:
        orthogonalization.check_settings(settings)
        if settings["use_muon"] and settings["hyperball"]:  # The weight keeps its norm.
            return settings | {"weight_decay": 0}
        if not settings["use_muon"] and isinstance(eps := settings["eps"], float) and eps == _DEFAULT_EPS:
            return settings | {"eps": ADAMW_EPS}
        return settings

    def add_param_group(self, param_group: Group) -> None:
        self._default_betas = self.defaults.pop("betas", self._default_betas)
        if isinstance(param_group, dict):  # torch raises otherwise.
            param_group.setdefault("betas", self._default_betas)
            if isinstance(param_group.get("lr"), DefaultLR):
                param_group["lr"] = self._resolve_default_lr(param_group["lr"])
        super().add_param_group(param_group)
        try:
            self._check_matrices(len(self.param_groups) - 1)
        except ValueError:
            self.param_groups.pop()
            raise

    def _resolve_default_lr(self, limit: float) -> Any:
        """Muon's usual lr is many times AdamW's, unless its update is scaled to match."""
        lr = self.defaults["lr"]
        if lr is None or self.defaults["adjust_lr_fn"] == "match_rms_adamw":
            return lr
        return min(float(lr), float(limit))

    def _get_cycled_momenta(self) -> dict[int, Any]:
        """torch's schedulers add "max_momentum" to the groups whose momentum they cycle."""
        return {index: group["momentum"] for index, group in enumerate(self.param_groups) if "max_momentum" in group}

    def _apply_cycled_momenta(self) -> None:
        """Copies each momentum that a scheduler has changed to beta1, which is AdamW's momentum."""
        momenta = self._get_cycled_momenta()
        for index, momentum in momenta.items():
            if momentum != self._applied_momenta.get(index):
                self.param_groups[index]["betas"] = (momentum, self.param_groups[index]["betas"][1])
        self._applied_momenta = momenta

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        self._apply_cycled_momenta()
        pairs = zip(packed["param_groups"], self.param_groups, strict=True)
        groups = [saved | {"betas": group["betas"]} for saved, group in pairs]
        return super().export_checkpoint(packed | {"param_groups": groups})

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        self._apply_cycled_momenta()
        try:
            return super().take_step(closure, gate)
        except ValueError:
            self._check_matrices(0)  # If a parameter is no matrix any more, this says what to do about it.
            raise

    def prepare_backward(self) -> None:
        self._apply_cycled_momenta()
        self._check_matrices(0)

    get_matrix_shape = staticmethod(orthogonalization.get_matrix_shape)

    def _check_matrices(self, first_group: int) -> None:
        with self.roster.annotate_errors():
            for index, group in enumerate(self.roster.get_groups()[first_group:], first_group):
                for start, end, settings in split_by_overrides(group):
                    for offset, param in enumerate(group["params"][start:end] if settings["use_muon"] else (), start):
                        label = f"param_groups[{index}]['params'][{offset}]"
                        orthogonalization.check_param(param, convert_to_builtin(settings | {"params": ()}), label)
