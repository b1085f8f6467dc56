"""The per-parameter values that one step reports, such as norms."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from mta.runtime.launch import TensorBatch


class ParamStats:
    """Owns the memory that the step writes them to. It holds no gradient."""

    def __init__(self, outputs: dict[str, set[int]]) -> None:
        """`outputs` is as in `StepSchedule`."""
        self._outputs = outputs
        self._batches: list[tuple[list[Tensor], list[int], Tensor]] = []

    def allocate_outputs(self, batches: Sequence[TensorBatch]) -> list[dict[str, Tensor]]:
        """Returns the launch arguments of each batch that receive the values."""
        arguments = []
        for batch in batches:
            table = torch.empty((len(self._outputs), len(batch)), dtype=torch.float32, device=batch.device)
            self._batches.append((list(batch.owners), batch.get_program_indices(), table))
            arguments.append(dict(zip(self._outputs, table, strict=True)) if len(batch) else {})
        return arguments

    def read_outputs(self, names: Sequence[str]) -> tuple[list[Tensor], Tensor] | None:
        """Returns the parameters that report `names` and a matrix with a row per name, or None if no group does."""
        if not (programs := self._outputs.get(names[0])):
            return None
        # The result is on a GPU if any parameter is, so that the host does not wait.
        devices = [table.device for _, _, table in self._batches]
        device = max(devices, key=lambda each: each.type == "cuda", default=torch.device("cpu"))
        params, pieces = [], [torch.empty((len(self._outputs), 0), dtype=torch.float32, device=device)]
        for owners, program_indices, table in self._batches:
            table, start = table.to(device, non_blocking=device.type == "cuda"), 0
            for is_reported, indices in groupby(program_indices, key=programs.__contains__):
                end = start + len(list(indices))
                if is_reported:
                    params += owners[start:end]
                    pieces.append(table[:, start:end])
                start = end
        first_row = list(self._outputs).index(names[0])  # An option's outputs are consecutive.
        return params, torch.cat(pieces, dim=1)[first_row : first_row + len(names)]
