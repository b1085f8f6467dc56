"""Muon's matrix functions, and how its settings split a parameter into matrices."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fused_optim.groups import Settings
from fused_optim.matrix.function import MAX_PADDED_NUMEL, matrix_function
from fused_optim.matrix.newton_schulz import Coefficients, Iteration, orthogonalize_

# Amsel et al., arXiv 2505.16932, as nanochat and dion use them. Their division of X by 1.02 is folded into step 1.
_POLAR_EXPRESS = (
    (8.156554524902461 / 1.02, -22.48329292557795 / 1.02**3, 15.878769915207462 / 1.02**5),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.875, -1.25, 0.375),
)
_SCALES: dict[str | None, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_SCALES[None] = _SCALES["original"]
TRANSPOSED_MODES = ("flatten_transposed", "stack_transposed")
"""The values of `as_matrices` for weights that are stored as (in, out)."""
STACKED_MODES = ("stack", "stack_transposed")
_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _is_coefficient_triple(value: Any) -> bool:
    is_triple = isinstance(value, Sequence) and len(value) == 3
    return is_triple and all(isinstance(number, Real | Tensor) and math.isfinite(number) for number in value)


def _parse_coefficients(coefficients: Any, steps: Any) -> tuple[Coefficients, ...]:
    if not isinstance(steps, int | float) or steps not in range(100):
        raise ValueError(f"ns_steps must be an integer from 0 to 99, not {steps!r}")
    coefficients = coefficients.tolist() if hasattr(coefficients, "tolist") else coefficients
    triples = [coefficients] if _is_coefficient_triple(coefficients) else coefficients
    if coefficients == "polar_express":
        triples = _POLAR_EXPRESS
    elif not (isinstance(triples, Sequence) and triples and all(map(_is_coefficient_triple, triples))):
        raise ValueError(
            f'ns_coefficients must be three numbers, three for each step, or "polar_express", not {coefficients!r}'
        )
    elif len(triples) > max(steps, 1):
        raise ValueError(f"ns_coefficients has {len(triples)} steps, but ns_steps is {steps}. Pass both")
    schedule = (triples[min(index, len(triples) - 1)] for index in range(int(steps)))
    return tuple((float(a), float(b), float(c)) for a, b, c in schedule)


def _check_row_splits(splits: Any) -> None:
    counts = [] if splits is None else splits if isinstance(splits, Sequence) and splits else [splits]
    if not all(isinstance(count, int | float) and 1 <= count < 2**31 and count == int(count) for count in counts):
        raise ValueError(f"row_splits must be a number of equal blocks, or the rows of each block, not {splits!r}")


def check_settings(settings: Settings) -> None:
    """Validates those of Muon's normalized settings that this module reads."""
    for name, choices in (
        ("adjust_lr_fn", _SCALES),
        ("ns_dtype", _DTYPES),
        ("as_matrices", (None, "flatten", "stack", *TRANSPOSED_MODES)),
    ):
        if settings[name] not in tuple(choices):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {settings[name]!r}")
    _check_row_splits(splits := settings["row_splits"])
    if settings["normuon"] and splits not in (None, 1, (1,), [1]):
        raise ValueError(f"normuon preserves the norm of a whole matrix, so it does not support row_splits={splits!r}")
    _parse_coefficients(settings["ns_coefficients"], settings["ns_steps"])


def _get_block_rows(rows: int, splits: Any) -> list[int]:
    return list(map(int, splits)) if isinstance(splits, Sequence) else [rows // int(splits or 1)] * int(splits or 1)


def get_matrix_shape(shape: tuple[int, ...], settings: Settings, label: str = "it") -> tuple[int, ...]:
    """Returns that of one matrix as it is stored. `label` names the parameter in an error."""
    mode = settings["as_matrices"]
    if len(shape) < 2:
        raise ValueError(
            f"{label} has shape {shape}, but Muon takes real matrices. Put it in a group with use_muon=False, as "
            "fused_optim.muon_groups(model) does. If FSDP1 or DeepSpeed has flattened it, use FSDP2"
        )
    if len(shape) == 3 and mode is None:
        raise ValueError(
            f'{label} has shape {shape}. Give its group as_matrices="stack" if it is a stack of matrices, such as '
            'experts, or as_matrices="flatten" if it is a convolution'
        )
    is_flattened = len(shape) > 2 and mode not in STACKED_MODES
    if is_flattened and settings["normuon"]:
        raise ValueError(f"{label} is flattened from shape {shape}, which normuon does not support. Set normuon=False")
    stored_shape = (shape[0], math.prod(shape[1:])) if is_flattened else shape[-2:]
    rows, splits = stored_shape[mode in TRANSPOSED_MODES], settings["row_splits"]
    if sum(_get_block_rows(rows, splits)) != rows:
        raise ValueError(f"{label} has {rows} rows, which row_splits={splits!r} does not divide")
    return stored_shape


def check_param(param: Tensor, settings: Settings, label: str) -> None:
    """Raises if `param` cannot be split into matrices as `settings` specify."""
    if param.is_complex():
        raise ValueError(
            f"{label} is {param.dtype}, but Muon takes real matrices. Put it in a group with use_muon=False"
        )
    _check_row_splits(settings["row_splits"])
    get_matrix_shape(tuple(param.shape), settings, label)


_parse_cached_coefficients = lru_cache(maxsize=64)(_parse_coefficients)


@matrix_function(dtype=torch.bfloat16, allows_padding=True)
def orthogonalize(
    stack: Tensor, *, shapes: Sequence[tuple[int, ...]], coefficients: Any, steps: int, eps: float, dtype: str | None,
    adjust_lr_fn: str | None, is_transposed: bool, row_splits: None = None,
) -> Tensor:  # fmt: skip
    """Replaces each matrix with its update. Zero rows and columns do not change the iteration."""
    iteration = Iteration(_parse_cached_coefficients(coefficients, steps), eps, _DTYPES[dtype])
    scales = [_SCALES[adjust_lr_fn](*(shape[:0:-1] if is_transposed else shape[1:])) for shape in shapes]
    # A scale that is fused into the last product is rounded differently, so small matrices never get one.
    is_fused = len(shapes) == 1 and stack[0].numel() > MAX_PADDED_NUMEL[stack.device.type]
    orthogonalize_(stack.mT if is_transposed else stack, iteration, scales[0] if is_fused else 1)
    for run, scale in () if is_fused else zip(stack.split([shape[0] for shape in shapes]), scales, strict=True):
        if scale != 1:
            run.mul_(scale)
    return stack


@matrix_function(dtype=torch.bfloat16)
def orthogonalize_blocks(stack: Tensor, *, row_splits: Any, is_transposed: bool, **keywords: Any) -> Tensor:
    """As `orthogonalize`, for each block of rows."""
    matrices = stack.mT if is_transposed else stack
    block_rows = _get_block_rows(matrices.shape[1], row_splits)
    is_one_stack = len(set(block_rows)) == 1 and not is_transposed
    for blocks in [stack.view(-1, block_rows[0], stack.shape[2])] if is_one_stack else matrices.split(block_rows, 1):
        orthogonalize.function(blocks, shapes=[blocks.shape], is_transposed=False, **keywords)
    return stack
