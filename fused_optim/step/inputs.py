"""Passes tensors with one value per index of the parameters' first dimension, such as a visibility mask, to a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim.groups import Settings
from mta.runtime.launch import TensorBatch
from mta.runtime.tensors import is_dtensor

STEP_INPUTS = "step inputs"
"""The key of the gate under which `step` passes its keyword arguments."""


def bind_step_inputs(batches: Sequence[TensorBatch], dtypes: Mapping[str, torch.dtype], inputs: Settings) -> None:
    """Validates `inputs`, and gives each parameter of `batches` the values for its rows. `dtypes` is `step_inputs`."""
    if inputs.keys() != dtypes.keys():
        raise TypeError(f"step() takes the inputs ({', '.join(dtypes)}), but got ({', '.join(inputs)})")
    vectors = {name: _convert_input(name, inputs[name], dtype) for name, dtype in dtypes.items()}
    for batch in batches:
        on_device = {name: vector.to(batch.device) for name, vector in vectors.items()}
        batch.bind_inputs([_select_local_rows(*item, param) for param in batch.owners for item in on_device.items()])


def _convert_input(name: str, value: Any, dtype: torch.dtype) -> Tensor:
    """Returns a copy in fp32, which stays unchanged if `value` is a view of a tensor that the step writes."""
    if not isinstance(value, Tensor) or is_dtensor(value) or value.is_sparse or value.is_complex():
        raise TypeError(f"{name} must be a plain, dense, real tensor, which is the same on all ranks, not {value!r}")
    if value.dim() == 0 or value.numel() != len(value):
        raise ValueError(f"{name} must have one value per row, but has shape {tuple(value.shape)}")
    if dtype is torch.bool and value.dtype is not dtype:  # It may be a list of indices.
        raise TypeError(f"{name} must have dtype torch.bool, not {value.dtype}")
    return value.detach().flatten().to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _select_local_rows(name: str, vector: Tensor, param: Any) -> Tensor:
    if len(vector) != len(param):
        raise ValueError(f"{name} has {len(vector)} rows, but a parameter has shape {tuple(param.shape)}")
    if not is_dtensor(param):
        return vector
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [each if getattr(each, "dim", None) == 0 else Replicate() for each in param.placements]
    return distribute_tensor(vector, param.device_mesh, placements, src_data_rank=None).to_local()
