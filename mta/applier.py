"""The calling convention of apex's multi_tensor_apply."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class MultiTensorApply:
    """Calls `op(chunk_size, overflow_buf, tensor_lists, *args)`. The ops of `mta.ops` ignore `chunk_size`."""

    available = True
    warned = False

    def __init__(self, chunk_size: int = 65536) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        """Never raises: importing `mta` fails if the extension is missing."""

    @torch._disable_dynamo
    def __call__(
        self, op: Callable[..., Result], noop_flag_buffer: Any, tensor_lists: Any, *args: Any, **kwargs: Any
    ) -> Result:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args, **kwargs)


multi_tensor_applier = MultiTensorApply()
