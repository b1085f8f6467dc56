"""Steps with `paged=True`, whose peak bandwidth is that of the link between the host and the GPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from fused_optim import FusedAdamW
from perf.checks import FP32_TOLERANCE, TOLERANCE_4_BIT, TOLERANCE_8_BIT, TOLERANCE_16_BIT
from perf.formulas import ADAMW
from perf.inputs import Input
from perf.job import Job, create_step_setup
from perf.optimizer_jobs import is_quantized
from perf.peak_bandwidth import Traffic


class PagedCase(NamedTuple):
    options: dict[str, Any]
    host_bytes: int
    """Per element: the moments, the master weight and the EMA. Block scales stay in device memory."""
    tolerance: float = FP32_TOLERANCE
    dtype: torch.dtype = torch.float32


PAGED_CASES = {
    "fp32 state": PagedCase({}, 8),
    "bf16 state": PagedCase({"state_format": "bf16"}, 4, TOLERANCE_16_BIT),
    "fp16 state": PagedCase({"state_format": "fp16"}, 4, TOLERANCE_16_BIT),
    "fp8_e4m3 state": PagedCase({"state_format": "fp8_e4m3"}, 2, TOLERANCE_8_BIT),
    "fp8_e5m2 state": PagedCase({"state_format": "fp8_e5m2"}, 2, TOLERANCE_8_BIT),
    "int8 state": PagedCase({"state_format": "int8"}, 2, TOLERANCE_8_BIT),
    "dynamic8 state": PagedCase({"state_format": "dynamic8"}, 2, TOLERANCE_8_BIT),
    "int4 state": PagedCase({"state_format": "int4"}, 1, TOLERANCE_4_BIT),
    "bf16 master": PagedCase({}, 10, dtype=torch.bfloat16),
    "bf16 master int8 state": PagedCase({"state_format": "int8"}, 4, TOLERANCE_8_BIT, torch.bfloat16),
    "fp16 master": PagedCase({}, 12, dtype=torch.float16),
    "EMA": PagedCase({"ema_decay": 0.9}, 12),
}


def is_paged(case: Input, device: str) -> bool:
    return device != "cpu" and is_quantized(case, device)


def create_paged_jobs() -> Iterator[Job]:
    for name, case in PAGED_CASES.items():
        expected = ADAMW._replace(tolerance=case.tolerance)
        setup = create_step_setup(partial(FusedAdamW, paged=True, **case.options), expected, case.dtype)
        yield Job(f"paged {name}", setup, {}, Traffic(host_link=2 * case.host_bytes), ("gpt2",), is_paged)
