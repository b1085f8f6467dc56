"""The expected result of each op, for the arguments that perf/op_jobs.py passes.

g is the gradient, p the parameter, and m, v and h are moments. The ops take step 10, so the state has taken 9.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from perf.formulas import apply_one_step, expect_reference, expect_torch


class OpFormula(NamedTuple):
    compute_outputs: Callable[..., dict[int, Tensor]] = lambda *tensors: {}
    """Takes one fp64 tensor from each list, and returns the new values to compare, by the index of their list."""
    norm_factor: float | None = None
    """If set, the op returns this multiple of the first list's norm."""


def _step_adam(g: Tensor, p: Tensor, m: Tensor, v: Tensor) -> Tensor:
    return apply_one_step(expect_reference("Adam", weight_decay=0.01), g, p, step=9, exp_avg=m, exp_avg_sq=v)


def _step_lion(g: Tensor, p: Tensor, m: Tensor) -> dict[int, Tensor]:
    return {1: apply_one_step(expect_reference("Lion", weight_decay=0.01), g, p, exp_avg=m)}


def _step_sgd(g: Tensor, p: Tensor, m: Tensor) -> dict[int, Tensor]:
    return {1: apply_one_step(expect_torch("SGD", momentum=0.9, weight_decay=0.01), g, p, momentum_buffer=m)}


def _step_adagrad(g: Tensor, p: Tensor, h: Tensor) -> dict[int, Tensor]:
    return {1: apply_one_step(expect_torch("Adagrad", lr=1e-3, weight_decay=0.01), g, p, step=torch.tensor(9.0), sum=h)}


def _step_novograd(g: Tensor, p: Tensor, m: Tensor) -> dict[int, Tensor]:
    flags = {"bias_correction": True, "grad_averaging": True, "reg_inside_moment": False}
    expected = expect_reference("NovoGrad", betas=(0.9, 0.999), weight_decay=0.01, **flags)
    return {1: apply_one_step(expected, g, p, step=9, exp_avg=m, v=1)}


def _step_lamb(g: Tensor, p: Tensor, m: Tensor, v: Tensor, *copy: Tensor) -> dict[int, Tensor]:
    """The op's global norm argument is twice its limit, so it halves the gradient."""
    return {1: apply_one_step(expect_reference("Lamb"), g / 2, p, step=9, exp_avg=m, exp_avg_sq=v)}


def _compute_lamb_stage1(g: Tensor, p: Tensor, m: Tensor, v: Tensor, update: Tensor) -> dict[int, Tensor]:
    """This op's `step` is the number of earlier steps. Its update is Adam's with lr=1."""
    expected = expect_reference("Adam", lr=1, eps=1e-6, weight_decay=1)
    return {4: p - apply_one_step(expected, g / 2, p, step=10, exp_avg=m, exp_avg_sq=v)}


COPY = OpFormula(lambda x, out: {1: x})
HALVE = OpFormula(lambda x, out: {1: x / 2})
NEGATE = OpFormula(lambda x: {0: -x})
AXPBY = OpFormula(lambda x, y, out: {2: x / 2 + y / 4})
NORM = OpFormula(norm_factor=1)
HALF_NORM = OpFormula(norm_factor=0.5)
NORM_AND_HALVE = HALVE._replace(norm_factor=1)
ADAM = OpFormula(lambda g, p, m, v: {1: _step_adam(g, p, m, v)})
ADAM_ON_MASTER = OpFormula(lambda g, p, m, v, master: dict.fromkeys((1, 4), _step_adam(g, master, m, v)))
LION = OpFormula(_step_lion)
SGD = OpFormula(_step_sgd)
ADAGRAD = OpFormula(_step_adagrad)
NOVOGRAD = OpFormula(_step_novograd)
LAMB = OpFormula(_step_lamb)
LAMB_STAGE1 = OpFormula(_compute_lamb_stage1)
LAMB_STAGE2 = OpFormula(lambda p, update: {0: p - 1e-3 * update})
