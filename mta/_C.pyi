from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

MAX_OPERANDS: int
MAX_BINDINGS: int
MAX_CONSTANTS: int
SUMS_PER_PASS: int
MAXIMA_PER_PASS: int
WINDOW_SIZE: int
SCALAR_FUNCTIONS: dict[str, int]
"""The addresses of the functions in kernels/scalars.h that generated code calls."""

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def set_instruction_set(name: str) -> None: ...
def get_formats() -> list[tuple[str, str, str, int, bool]]: ...

class TensorBatch:
    device: torch.device
    owners: list[torch.Tensor]
    written_tensors: list[torch.Tensor]
    copy_backs: list[Callable[[], object]]
    def __init__(self, on_device: torch.Tensor, settings: dict[str, Any], group: dict[str, Any]) -> None:
        """Creates an empty batch on the device of `on_device`. It runs program 0."""

    def __len__(self) -> int: ...
    def get_program_indices(self) -> list[int]: ...
    def bind_inputs(self, inputs: Sequence[torch.Tensor], /) -> None:
        """Sets the last operands of each tensor, in order. Each is fp32, with a value per index of dimension 0."""

    def add_scratch_array(self, memory: torch.Tensor, offsets: Sequence[int], /) -> None:
        """Sets each tensor's offset in the flat `memory`, which becomes the scratch array with the next index."""

    def fuse_unscaling(self) -> list[Any]:
        """Makes the update unscale the gradients in place. Returns the gradients that the caller must unscale."""

class OperandSource:
    def __init__(self, list: int, aux_list: int, formats: Sequence[str]) -> None: ...

class Signature:
    hit_count: int
    """The number of calls that have reused cached tensor descriptors."""
    def __init__(
        self,
        operands: Sequence[OperandSource],
        list_count: int,
        writes: int,
        variants: Sequence[Any],
    ) -> None: ...
    def get_batches(self, lists: Sequence[Sequence[Any]], allows_multiple_devices: bool) -> list[TensorBatch]: ...

class Field:
    def __init__(
        self, format: str, key: str | None, aux_key: str | None, tag: str | None, needs_store: bool
    ) -> None: ...

class Storage:
    def __init__(self, fields: Sequence[Field], paged: bool, unused_master_keys: Sequence[str]) -> None: ...

class Layout:
    def __init__(
        self,
        by_dtype: Sequence[Sequence[Storage]],
        min_large_size: int,
        factored: dict[str, Any],
        scalars: dict[str, int],
        is_factored: bool,
    ) -> None: ...

def has_only_plain_tensors(states: Iterable[Any], keys: frozenset[Any], /) -> bool: ...

class ParamRanges:
    def __init__(self, param_ranges: list[Any]) -> None: ...
    def install_guards(
        self, groups: list[dict[str, Any]], overrides: dict[Any, Any], keys: frozenset[str], /
    ) -> None: ...
    def check_guards(self, groups: list[dict[str, Any]], overrides: dict[Any, Any]) -> bool: ...

def is_launch_cache_enabled() -> bool:
    """False on an untested torch release, or if MTA_DISABLE_LAUNCH_CACHE=1 was set when mta was imported."""

class LaunchCache:
    hit_count: int
    """The number of calls that have reused cached tensor descriptors."""
    def get_batches(
        self,
        param_ranges: ParamRanges,
        groups: list[dict[str, Any]],
        state: Mapping[torch.Tensor, Any],
        counters: Mapping[torch.Tensor, Any],
        local_pair: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor, torch.Size]],
        param_slices: Sequence[tuple[int, int, int, int]] | None,
    ) -> tuple[list[TensorBatch], list[tuple[int, int]]]:
        """Returns the batches, and (range index, offset) of each parameter whose state is missing or invalid.

        It visits only `param_slices`, unless that is None.
        """

def build_batches_from_pairs(
    param_ranges: ParamRanges,
    groups: list[dict[str, Any]],
    state: Mapping[torch.Tensor, Any],
    counters: Mapping[torch.Tensor, Any],
    local_pair: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor, torch.Size]],
    param_slices: Sequence[tuple[int, int, int, int]] | None,
) -> tuple[list[TensorBatch], list[tuple[int, int]]]:
    """Like `LaunchCache.get_batches`, but it caches nothing, and calls `local_pair` for plain tensors too.

    It reads the entries of a parameter's state only after that call.
    """

class Backend: ...

def create_cpu_backend(
    allocate: Callable[[int], torch.Tensor],
    compile: Callable[[Any, str, int], tuple[int, int]],
    get_thread_count: Callable[[], int],
    /,
) -> Backend: ...
def create_cuda_backend(
    allocate: Callable[[int], torch.Tensor],
    load_kernel: Callable[[Any, str, bool, bool], int],
    check_status: Callable[[int], None],
    get_current_stream: Callable[[], int],
    push_context: int,
    pop_context: int,
    launch_kernel: int,
    context: int,
    table_bytes: int,
    chunk_size: int,
    /,
) -> Backend: ...

class Body:
    def __init__(self, python_object: Any) -> None: ...

class Schedule:
    def __init__(self, python_object: Any) -> None: ...

class Launch:
    memory: Any
    """An fp64 tensor with the reduction buffers followed by the workspace, or None if both are empty."""
    def __init__(
        self,
        batch: TensorBatch,
        schedule: Schedule,
        arguments: dict[str, Any],
        backend: Backend,
        has_all_reduce: bool,
        /,
    ) -> None: ...
    def get_workspace_ranges(self, array_indices: Sequence[int]) -> list[tuple[int, int]]: ...

def run_passes(launches: Sequence[Launch], first: int, end: int, /) -> None:
    """An `end` beyond the last pass also runs the batches' copy-backs and increments the version counters."""

def run_schedule(batch: TensorBatch, schedule: Schedule, arguments: dict[str, Any], backend: Backend, /) -> None: ...
