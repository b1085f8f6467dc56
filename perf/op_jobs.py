"""Single kernels, called through the applier."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mta import multi_tensor_applier, ops, quantized_zeros
from perf import op_formulas as formulas
from perf.checks import FP32_TOLERANCE, NORM_TOLERANCE, TOLERANCE_8_BIT, check_close, compute_fp64_norm, to_fp64
from perf.inputs import Input
from perf.job import Job, Setup
from perf.op_formulas import OpFormula
from perf.peak_bandwidth import Traffic
from perf.peers import import_object
from perf.timing import Candidate

TensorLists = list[list[Tensor]]
Bind = Callable[[TensorLists, str], Callable[[], Any]]
"""Takes the lists and the device, and returns the call to time."""

EXTREME_INPUTS = ("gpt2", "tiny")
ADAM_ARGS = (1e-3, 0.9, 0.999, 1e-8, 10, 1, 1, 0.01)
LAMB_ARGS = (1e-3, 0.9, 0.999, 1e-6, 10, 1, 0.01, 1, 1, 2.0, 1.0, False)
LION_ARGS = (1e-4, 0.9, 0.99, 10, 0.01)


def create_tensor_lists(list_types: str, case: Input, device: str) -> tuple[TensorLists, TensorLists]:
    """Returns the tensor lists, and for each list its sampled tensors in fp64, taken before any quantization.

    `list_types` has one letter per list: x for any fp32 values, v for positive ones, h for bf16, and q or Q for the
    codes of a signed or a positive moment. The lists with the scales of the codes come last.
    """
    lists: TensorLists = []
    scales: TensorLists = []
    samples: TensorLists = []
    for list_type in list_types:
        tensors = case.create_tensors(
            device, torch.bfloat16 if list_type == "h" else torch.float32, 1e-2, positive=list_type in "vQ"
        )
        samples.append([to_fp64(tensors[tensor_index]) for tensor_index in case.sample_indices])
        if list_type in "qQ":
            codes, block_scales = map(
                list, zip(*(quantized_zeros(x, positive=list_type == "Q") for x in tensors), strict=True)
            )
            ops.multi_tensor_quantize(0, None, [tensors, codes, block_scales], list_type == "Q")
            scales.append(block_scales)
            tensors = codes
        lists.append(tensors)
    return lists + scales, samples


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    values = torch.empty_like(codes, dtype=torch.float32)
    ops.multi_tensor_dequantize(0, None, [[codes], [scales], [values]])
    return values


def create_op_setup(bind: Bind, list_types: str, formula: OpFormula) -> Setup:
    tolerance = TOLERANCE_8_BIT if "q" in list_types else FP32_TOLERANCE

    def setup(case: Input, device: str) -> Candidate:
        lists, samples = create_tensor_lists(list_types, case, device)
        run = bind(lists, device)
        returned = run()
        if formula.norm_factor:
            check_close(
                "the norm", returned[0], formula.norm_factor * compute_fp64_norm(lists[0]), tolerance=NORM_TOLERANCE
            )
        for tensor_index, before in zip(case.sample_indices, zip(*samples, strict=True), strict=True):
            for list_index, expected in formula.compute_outputs(*before).items():
                actual = lists[list_index][tensor_index]
                if list_types[list_index] == "q":
                    actual = _dequantize(actual, lists[len(list_types)][tensor_index])
                check_close(
                    f"tensor {tensor_index} of list {list_index}", actual, expected, before[list_index], tolerance
                )
        return Candidate(run)

    return setup


def bind_applier(path: str, arguments: Any, order: tuple[int, ...] | None) -> Bind:
    """An ellipsis in `arguments` is replaced by a tensor of ones, with one element per tensor of a list."""

    def bind(lists: TensorLists, device: str) -> Callable[[], Any]:
        op, lists = import_object(path), lists if order is None else [lists[list_index] for list_index in order]
        flag, per_tensor = torch.zeros(1, dtype=torch.int32, device=device), torch.ones(len(lists[0]), device=device)
        op_arguments = [per_tensor if argument is ... else argument for argument in arguments]
        return lambda: multi_tensor_applier(op, flag, lists, *op_arguments)

    return bind


def bind_torch(function: Callable[..., object]) -> Bind:
    def bind(lists: TensorLists, device: str) -> Callable[[], Any]:
        steps = [torch.full((), 10.0, device=device) for _ in lists[0]]
        return lambda: function(steps, *lists)

    return bind


def _compute_norms(_: Any, x: Any) -> tuple[Tensor, Tensor]:
    norms = torch.stack(torch._foreach_norm(x))
    return norms.norm(), norms


def _compute_unscaled_norms(_: Any, x: Any) -> list[Tensor]:
    return [0.5 * norm for norm in _compute_norms(_, x)]


def _scale(_: Any, x: Any, out: Any) -> None:
    torch._foreach_copy_(out, x)
    torch._foreach_mul_(out, 0.5)


def _norm_and_scale(_: Any, x: Any, out: Any) -> tuple[Tensor, Tensor]:
    norms = _compute_norms(_, x)
    _scale(_, x, out)
    return norms


def _axpby(_: Any, x: Any, y: Any, out: Any) -> None:
    _scale(_, x, out)
    torch._foreach_add_(out, y, alpha=0.25)


def _step_adam(steps: Any, g: Any, p: Any, m: Any, v: Any) -> None:
    hyperparameters: Any = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    torch._fused_adamw_(p, g, m, v, [], steps, amsgrad=False, maximize=False, **hyperparameters)


def _step_sgd(_: Any, g: Any, p: Any, m: Any) -> None:
    hyperparameters: Any = {"lr": 1e-3, "momentum": 0.9, "dampening": 0.0, "weight_decay": 0.01}
    torch._fused_sgd_(p, g, m, nesterov=False, maximize=False, is_first_step=False, **hyperparameters)


def _step_adagrad(steps: Any, g: Any, p: Any, h: Any) -> None:
    torch._fused_adagrad_(p, g, h, steps, lr=1e-3, lr_decay=0.0, weight_decay=0.01, eps=1e-10, maximize=False)


def _negate(_: Any, x: Any) -> None:
    torch._foreach_mul_(x, -1.0)


def _copy(_: Any, x: Any, out: Any) -> None:
    torch._foreach_copy_(out, x)


def create_job(
    name: str, list_types: str, arguments: Any, formula: OpFormula, traffic: Traffic,
    torch_function: Any = None, order: Any = None, suffix: str = "",
) -> Job:  # fmt: skip
    def create_applier_setup(module: str) -> Setup:
        return create_op_setup(bind_applier(f"{module}.multi_tensor_{name}", arguments, order), list_types, formula)

    peers = {"apex": create_applier_setup("amp_C")} | (
        {"torch": create_op_setup(bind_torch(torch_function), list_types, formula)} if torch_function else {}
    )
    return Job(f"op {name}{suffix}", create_applier_setup("mta.ops"), peers, traffic, EXTREME_INPUTS)


def create_op_jobs() -> Iterator[Job]:
    yield create_job("scale", "xx", (0.5,), formulas.HALVE, Traffic(copy=8), _scale)
    yield create_job("scale", "x", (-1.0,), formulas.NEGATE, Traffic(8), _negate, (0, 0), " in place")
    yield create_job("scale", "xh", (1.0,), formulas.COPY, Traffic(copy=6), _copy, None, " to bf16")
    yield create_job("axpby", "xxx", (0.5, 0.25, -1), formulas.AXPBY, Traffic(copy=12), _axpby)
    yield create_job("l2norm", "x", (True,), formulas.NORM, Traffic(read=4), _compute_norms)
    yield create_job("l2norm", "h", (True,), formulas.NORM, Traffic(read=2), _compute_norms, None, " bf16")
    yield create_job("l2norm_mp", "x", (True,), formulas.NORM, Traffic(read=4), _compute_norms)
    yield create_job("unscale_l2norm", "x", (0.5, True), formulas.HALF_NORM, Traffic(read=4), _compute_unscaled_norms)
    yield create_job("l2norm_scale", "xx", (0.5, True), formulas.NORM_AND_HALVE, Traffic(copy=8), _norm_and_scale)
    yield create_job("adam", "xxxv", ADAM_ARGS, formulas.ADAM, Traffic(28), _step_adam)
    yield create_job("adam_capturable", "xxxv", (*ADAM_ARGS, 1.0), formulas.ADAM, Traffic(32))
    yield create_job("adam_capturable_master", "hhxvx", (*ADAM_ARGS, 1.0), formulas.ADAM_ON_MASTER, Traffic(28, copy=2))
    yield create_job("lion", "xxx", LION_ARGS, formulas.LION, Traffic(20))
    yield create_job(
        "sgd", "xxx", (0.01, 0.9, 0.0, 1e-3, False, False, False, 1.0), formulas.SGD, Traffic(20), _step_sgd
    )
    yield create_job("adagrad", "xxv", (1e-3, 1e-10, 0, 0.01), formulas.ADAGRAD, Traffic(20), _step_adagrad)
    novograd = (..., 1e-3, 0.9, 0.999, 1e-8, 10, 1, 0.01, 1, 1, 2)
    yield create_job("novograd", "xxx", novograd, formulas.NOVOGRAD, Traffic(20, read=4))
    yield create_job("lamb", "xxxv", LAMB_ARGS, formulas.LAMB, Traffic(28, read=16))
    yield create_job("lamb_mp", "hxxvh", (*LAMB_ARGS, 0.0, 1.0), formulas.LAMB, Traffic(26, read=14, copy=2))
    stage1 = (..., 10, 0.9, 0.999, 1e-6, 2.0, 1.0)
    yield create_job("lamb_stage1_cuda", "xxxvx", stage1, formulas.LAMB_STAGE1, Traffic(20, copy=8))
    yield create_job("lamb_stage2_cuda", "xx", (..., ..., 1e-3, 0.01, False), formulas.LAMB_STAGE2, Traffic(12))
    yield create_job("adam_quantized", "xxqQ", ADAM_ARGS, formulas.ADAM, Traffic(16.25))
    yield create_job("lion_quantized", "xxq", LION_ARGS, formulas.LION, Traffic(14.125))
    yield create_job("quantize", "xq", (), formulas.COPY, Traffic(copy=5.06))
    yield create_job("dequantize", "qx", (), formulas.COPY, Traffic(copy=5.06), None, (0, 2, 1))
