"""Muon's step against other implementations, all configured for the same amount of work, and its symmetric product."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_optim import FusedMuon, symmetric_matmul
from fused_optim.matrix.newton_schulz import has_fast_bf16
from perf.checks import TOLERANCE_8_BIT, Expected, check_close, to_fp64
from perf.inputs import Input
from perf.job import Job, Setup, create_step_setup
from perf.peers import create_peer_factory
from perf.timing import Candidate
from tests.support import muon_reference

# The iteration in bf16 has the same error against fp64 as 8-bit state.
MUON = Expected(muon_reference.Muon, TOLERANCE_8_BIT)
INPUTS = ("gpt2_matrices", "expert_matrices", "lora")
TORCH_SETTINGS = {"weight_decay": 0.1, "nesterov": True, "ns_coefficients": muon_reference.JORDAN_COEFFICIENTS}


# dion's Triton kernels have fixed coefficients, which are these of Jiacheng You.
_YOU_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_compute_dion_update = partial(
    muon_reference.compute_scaled_update, adjust_lr_fn="spectral_unclamped", rounds=_YOU_COEFFICIENTS
)
_DION_MUON = MUON._replace(reference=partial(muon_reference.Muon, orthogonalize=_compute_dion_update))


def _has_only_matrices(case: Input, device: str) -> bool:
    return all(len(shape) == 2 for shape in case.shapes)


def _create_optimuon(groups: Any) -> torch.optim.Optimizer:
    """Its matrix products default to fp16, with which one step takes minutes on most CPUs."""
    device = groups[0]["params"][0].device
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16 if has_fast_bf16(device) else torch.float32
    factory = create_peer_factory(
        "optimuon.Muon", **TORCH_SETTINGS, ns_dtype=dtype, ns_norm_scale=1.0, cautious_wd=False, normuon=False
    )
    return factory(groups)


def _create_product_setup(multiply: Callable[[Tensor, Tensor], Tensor]) -> Setup:
    """Times X @ X.mT on one stack of wide matrices for each shape, in the dtype that Muon would use."""

    def setup(case: Input, device: str) -> Candidate:
        dtype = torch.bfloat16 if has_fast_bf16(torch.device(device)) else torch.float32
        counts = Counter(tuple(sorted(shape)) for shape in case.shapes)
        stacks = [torch.randn(count, *shape, device=device, dtype=dtype) for shape, count in counts.items()]
        for stack in stacks:
            check_close("the last product", multiply(stack, stack.mT)[-1], to_fp64(stack[-1]) @ to_fp64(stack[-1]).mT)
        return Candidate(lambda: [multiply(stack, stack.mT) for stack in stacks])

    return setup


def create_muon_jobs() -> Iterator[Job]:
    peers = {
        "torch": create_peer_factory("torch.optim.Muon"),
        "timm": create_peer_factory("timm.optim.Muon", **TORCH_SETTINGS, adjust_lr_fn="original"),
        "optimuon": _create_optimuon,
        "gram-newton-schulz": create_peer_factory(
            "gram_newton_schulz.Muon",
            "cuda",
            ns_coefficients=5 * [muon_reference.JORDAN_COEFFICIENTS],
            adjust_lr=lambda lr, shape: lr * max(1, shape[-2] / shape[-1]) ** 0.5,
            gram_newton_schulz_restart_iterations=[2],
        ),
    }
    setups = {name: create_step_setup(factory, MUON) for name, factory in peers.items()}
    dion = create_peer_factory(
        "dion.Muon", "cuda", weight_decay=0.1, nesterov=True, use_triton=True, use_polar_express=False
    )
    setups["dion"] = create_step_setup(dion, _DION_MUON)
    yield Job("Muon", create_step_setup(FusedMuon, MUON), setups, inputs=INPUTS, is_applicable=_has_only_matrices)
    int8 = create_step_setup(
        partial(FusedMuon, state_format="int8", max_grad_norm=1.0), MUON._replace(max_grad_norm=1.0)
    )
    yield Job("Muon int8 clip", int8, {"torch": setups["torch"]}, inputs=INPUTS[:1], is_applicable=_has_only_matrices)
    yield Job(
        "symmetric product",
        _create_product_setup(symmetric_matmul),
        {"torch": _create_product_setup(torch.bmm)},
        inputs=INPUTS[:2],
        is_applicable=_has_only_matrices,
    )
