"""The dtypes and state formats that parametrize tests."""

import torch

FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]
QUANTIZED_FORMATS = ["int8", "fp8_e4m3", "fp8_e5m2", "fp16", "bf16", "dynamic8", "int4"]
# (state_format, block_wise) for each supported combination.
QUANTIZED_VARIANTS = [(name, True) for name in QUANTIZED_FORMATS] + [
    (name, False) for name in QUANTIZED_FORMATS if name != "int4"
]
