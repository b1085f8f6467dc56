"""Multi-tensor apply: one launcher that runs a rule over whole lists of tensors, on CUDA or on the CPU."""

import os
import pkgutil

# In a checkout, these sources shadow the installed package, which has the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from mta import ops
from mta._C import instruction_set, instruction_sets, is_launch_cache_enabled, set_instruction_set
from mta.applier import MultiTensorApply, multi_tensor_applier
from mta.formats.encoded import quantized_zeros
from mta.kernel import Kernel, kernel
from mta.tracing import RuleError, report_nonfinite, sum_over_all

if _instruction_set_override := os.environ.get("MTA_INSTRUCTION_SET"):
    set_instruction_set(_instruction_set_override)

__all__ = [
    "Kernel",
    "MultiTensorApply",
    "RuleError",
    "instruction_set",
    "instruction_sets",
    "is_launch_cache_enabled",
    "kernel",
    "multi_tensor_applier",
    "ops",
    "quantized_zeros",
    "report_nonfinite",
    "set_instruction_set",
    "sum_over_all",
]
