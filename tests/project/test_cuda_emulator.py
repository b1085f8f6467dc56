"""The emulator reproduces CUDA's errors and ordering, which the tests that run on it rely on."""

import ctypes
import re
import subprocess
import sys

import pytest
import torch

from mta import multi_tensor_applier as apply
from mta import ops
from tests import cuda_emulator
from tests.cuda_emulator import probes
from tests.support.assertions import forbid_synchronization
from tests.support.cuda_devices import requires_emulator
from tests.support.extension_build import ROOT

pytestmark = [requires_emulator, pytest.mark.usefixtures("cuda_device")]

MEMCPY_DEFAULT = 4
INVALID_HANDLE, UNSUPPORTED, INVALIDATED, UNJOINED, ISOLATION = 400, 900, 901, 904, 905
SYNCHRONIZING_OPS = {
    "item": lambda x: x.sum().item(),
    "device to host": lambda x: x.cpu(),
    "host to device": lambda x: x.copy_(torch.ones(3)),
    "mask": lambda x: x[x > 0],
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}


def launch_doubling_kernel(x):
    apply(ops.multi_tensor_scale, None, [[x], [x]], 2.0)


def run_under_emulator(*arguments):
    return subprocess.check_output([sys.executable, "-m", "tests.cuda_emulator", *arguments], text=True, cwd=ROOT)


def test_ops_reject_mixed_devices():
    x = torch.ones(3, device="cuda:1")
    assert (x * torch.tensor(2.0)).tolist() == x.to("cuda:0").mul(2).tolist() == [2, 2, 2]
    for mixed_device_op in (
        lambda: x + torch.ones(3),
        lambda: x + torch.ones((), device="cuda:0"),
        lambda: torch.ones(()).add_(x[0]),
        lambda: torch.stack([x[0], torch.ones(())]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed_device_op()


@pytest.mark.parametrize(
    ("source_device", "target_device", "wait_count"), [("cpu", "cuda", 2), ("cuda", "cpu", 2), ("cuda:0", "cuda:1", 0)]
)
def test_foreach_copy_accepts_different_devices(source_device, target_device, wait_count):
    sources = [torch.full((3,), value, device=source_device) for value in (1.0, 2.0)]
    targets = [torch.zeros(3, device=target_device) for _ in sources]
    with probes.count_calls() as counts:
        torch._foreach_copy_(targets, sources)
    assert counts.waits == wait_count
    assert [target.tolist() for target in targets] == [[1, 1, 1], [2, 2, 2]]


def test_foreach_ops_check_devices_per_index():
    tensors = [torch.ones(3, device=device) for device in ("cuda:0", "cuda:1", "cpu")]
    assert [total.tolist() for total in torch._foreach_add(tensors, tensors)] == 3 * [[2, 2, 2]]
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add(tensors, tensors[::-1])


@pytest.mark.parametrize("op_name", SYNCHRONIZING_OPS)
def test_host_sync_is_counted_and_raises_in_sync_debug_mode(op_name):
    x = torch.ones(3, device="cuda")
    with probes.count_calls() as counts:
        SYNCHRONIZING_OPS[op_name](x)
    assert counts.waits == 1
    with forbid_synchronization(), pytest.raises(RuntimeError, match="synchronizing"):
        SYNCHRONIZING_OPS[op_name](x)


def test_host_sync_raises_during_capture():
    # A failed capture corrupts torch's generator and allocator state, so this runs in a subprocess.
    program = """
import torch
x = torch.ones(3, device="cuda")
torch.cuda.set_stream(torch.cuda.Stream())
(graph := torch.cuda.CUDAGraph()).capture_begin()
for wait in (x.cpu, lambda: x.nonzero(), torch.cuda.synchronize, graph.capture_end):
    try:
        wait()
    except RuntimeError as error:
        print(str(error).splitlines()[0])
"""
    *waits, end = run_under_emulator("-c", program).splitlines()
    assert waits == ["CUDA error: operation not permitted when stream is capturing"] * 3
    assert "previous error during capture" in end


def test_a_graph_runs_only_when_it_is_replayed():
    x = torch.ones(3, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch_doubling_kernel(x)
        total = x.add_(1).sum()
    assert x.tolist() == [1, 1, 1]
    graph.replay()
    graph.replay()
    assert total.item() == 21


def test_launch_is_deferred_until_its_stream_is_synchronized():
    x, side_stream = torch.ones(3, device="cuda"), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        launch_doubling_kernel(x)
    assert x.tolist() == [1, 1, 1]
    torch.cuda.current_stream().wait_stream(side_stream)
    assert x.tolist() == [2, 2, 2]


def call_runtime(name, *arguments):
    """Returns the error code. Tensors are passed by address."""
    values = [argument.data_ptr() if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    code = getattr(cuda_emulator.library, name)(
        *(ctypes.c_void_p(value) if type(value) is int else value for value in values)
    )
    cuda_emulator.library.cudaGetLastError()
    return code


def create_handle(name, *arguments):
    handle = ctypes.c_void_p()
    assert call_runtime(name, ctypes.byref(handle), *arguments) == 0
    return handle.value


def create_byte(kind, value):
    byte = torch.full((1,), value, dtype=torch.uint8, device=kind if "cuda" in kind else "cpu")
    torch.cuda.synchronize(byte.device if byte.is_cuda else None)
    return byte.pin_memory() if kind == "pinned" else byte


def read_byte(tensor):
    """Reads the current value without synchronizing any stream."""
    return ctypes.c_uint8.from_address(tensor.data_ptr()).value


@pytest.mark.parametrize(
    ("function", "source_kind", "target_kind", "waits_for_stream", "waits_for_copy"),
    [
        ("cudaMemcpy", "cuda", "cuda", False, False),
        ("cudaMemcpy", "pageable", "cuda", True, False),
        ("cudaMemcpy", "pinned", "cuda", True, True),
        ("cudaMemcpy", "cuda", "pinned", True, True),
        ("cudaMemcpy", "cuda", "pageable", True, True),
        ("cudaMemcpy", "pinned", "pinned", True, True),
        ("cudaMemcpyAsync", "cuda", "cuda", False, False),
        ("cudaMemcpyAsync", "pageable", "cuda", False, False),
        ("cudaMemcpyAsync", "pinned", "cuda", False, False),
        ("cudaMemcpyAsync", "cuda", "pinned", False, False),
        ("cudaMemcpyAsync", "cuda", "pageable", True, True),
        ("cudaMemcpyAsync", "pinned", "pinned", True, True),
    ],
)
def test_memcpy_blocks_the_host_as_documented(function, source_kind, target_kind, waits_for_stream, waits_for_copy):
    source, target, marker = create_byte(source_kind, 1), create_byte(target_kind, 0), create_byte("cuda", 0)
    marker.fill_(1)
    assert call_runtime(function, target, source, 1, MEMCPY_DEFAULT, 0) == 0
    assert (read_byte(marker), read_byte(target)) == (waits_for_stream, waits_for_copy)
    torch.cuda.synchronize()
    assert read_byte(target) == 1


@pytest.mark.parametrize(("source_kind", "expected"), [("pageable", 1), ("pinned", 2)])
def test_a_non_blocking_copy_stages_only_pageable_memory(source_kind, expected):
    source, target = create_byte(source_kind, 1), create_byte("cuda", 0)
    target.copy_(source, non_blocking=True)
    source.fill_(2)
    assert target.item() == expected


@pytest.mark.parametrize("function", ["cudaMemset", "cudaMemsetAsync"])
@pytest.mark.parametrize("kind", ["cuda", "pinned"])
def test_only_a_synchronous_memset_of_pinned_memory_blocks_the_host(function, kind):
    assert call_runtime(function, target := create_byte(kind, 0), 1, 1, 0) == 0
    assert read_byte(target) == ((function, kind) == ("cudaMemset", "pinned"))
    torch.cuda.synchronize()
    assert read_byte(target) == 1


@pytest.mark.parametrize("kind", ["blocking", "non-blocking", "per-thread"])
@pytest.mark.parametrize("is_legacy_first", [False, True])
def test_the_legacy_stream_synchronizes_only_with_blocking_streams(kind, is_legacy_first):
    other = 2 if kind == "per-thread" else create_handle("cudaStreamCreateWithFlags", int(kind == "non-blocking"))
    first, second = (0, other) if is_legacy_first else (other, 0)
    source, target = create_byte("cuda", 0), create_byte("cuda", 0)
    call_runtime("cudaMemsetAsync", source, 1, 1, first)
    call_runtime("cudaMemcpyAsync", target, source, 1, MEMCPY_DEFAULT, second)
    call_runtime("cudaStreamSynchronize", second)
    assert read_byte(target) == (kind != "non-blocking")


@pytest.mark.parametrize("operation", ["fill", "copy"])
def test_torch_fills_and_copies_are_queued_on_their_stream(operation):
    source, target, side_stream = create_byte("cuda", 1), create_byte("cuda", 0), torch.cuda.Stream()
    with torch.cuda.stream(side_stream):
        target.fill_(1) if operation == "fill" else target.copy_(source)
    assert (target.item(), side_stream.query()) == (0, False)
    assert any(side_stream.query() for _ in range(100))
    assert target.item() == 1


@pytest.mark.parametrize("is_default_first", [False, True])
@pytest.mark.parametrize("has_dependency", [False, True])
def test_streams_are_reordered_unless_there_is_a_dependency(is_default_first, has_dependency):
    source, target, streams = create_byte("cuda", 0), create_byte("cuda", 2), [torch.cuda.Stream()]
    streams.insert(0 if is_default_first else 1, torch.cuda.current_stream())
    with torch.cuda.stream(streams[0]):
        source.fill_(1)
    if has_dependency:
        streams[1].wait_stream(streams[0])
    with torch.cuda.stream(streams[1]):
        target.copy_(source)
    torch.cuda.synchronize()
    assert target.item() == has_dependency


def test_cuda_free_waits_only_for_the_device_of_the_allocation():
    allocation = create_handle("cudaMalloc", 8)
    markers = [create_byte(f"cuda:{index}", 0).fill_(1) for index in range(2)]
    assert call_runtime("cudaFree", 0) == 0
    assert list(map(read_byte, markers)) == [0, 0]
    assert call_runtime("cudaFree", allocation) == 0
    assert list(map(read_byte, markers)) == [1, 0]
    torch.cuda.synchronize(1)


def test_an_event_is_recorded_only_on_its_own_device():
    event = create_handle("cudaEventCreate")
    assert call_runtime("cudaEventRecord", event, torch.cuda.Stream(1).cuda_stream) == INVALID_HANDLE
    assert call_runtime("cudaEventRecord", event, torch.cuda.Stream(0).cuda_stream) == 0


@pytest.mark.parametrize(
    ("violation", "expected"),
    [
        (None, [0]),
        ("unjoined", [UNJOINED]),
        ("outside event", [ISOLATION, INVALIDATED]),
        ("query", [UNSUPPORTED, INVALIDATED]),
    ],
)
def test_a_capture_checks_the_dependencies_between_streams(violation, expected):
    origin, fork = (create_handle("cudaStreamCreateWithFlags", 1) for _ in range(2))
    event, target, codes = create_handle("cudaEventCreate"), create_byte("cuda", 0), []
    call_runtime("cudaEventRecord", event, fork)
    call_runtime("cudaStreamBeginCapture", origin, 0)
    if violation == "outside event":
        codes.append(call_runtime("cudaStreamWaitEvent", origin, event, 0))
    if violation == "query":
        codes.append(call_runtime("cudaStreamQuery", origin))
    call_runtime("cudaEventRecord", event, origin)
    call_runtime("cudaStreamWaitEvent", fork, event, 0)
    call_runtime("cudaMemsetAsync", target, 1, 1, fork)
    if violation != "unjoined":
        call_runtime("cudaEventRecord", event, fork)
        call_runtime("cudaStreamWaitEvent", origin, event, 0)
    codes.append(call_runtime("cudaStreamEndCapture", origin, ctypes.byref(ctypes.c_void_p())))
    assert codes == expected


@pytest.mark.parametrize("memory_device", ["cpu", "cuda:1"])
def test_kernel_cannot_access_pageable_memory_or_another_device(memory_device):
    memory = torch.ones(3, device=memory_device)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cuda:0"), 12)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        launch_doubling_kernel(torch.empty(0, device="cuda:0").set_(storage))


def test_fail_launch_fails_only_the_selected_launch():
    x = torch.ones(3, device="cuda")
    with probes.fail_launch(2), probes.count_calls() as counts:
        launch_doubling_kernel(x)
        with pytest.raises(RuntimeError, match="OUT_OF_RESOURCES"):
            launch_doubling_kernel(x)
        launch_doubling_kernel(x)
    assert (counts.launches, x.tolist()) == (2, [4, 4, 4])


def test_events_measure_a_sleep():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(2 * 10**9)
    end.record()
    assert not end.query()
    end.synchronize()
    assert start.elapsed_time(end) >= 1000


def test_child_process_inherits_the_emulator():
    child = "import torch; print(torch.ones(1, device='cuda:1') + 1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert run_under_emulator("-c", parent) == "tensor([2.], device='cuda:1')\n"


@pytest.mark.exhaustive
def test_the_training_example_lowers_the_loss():
    options = ["--device", "cuda", "--dtype", "bf16", "--state-format", "int8", "--max-grad-norm", "1", "--steps", "8"]
    first, last = re.search(
        r"loss: (\S+) at the start, (\S+) at", run_under_emulator("examples/train.py", *options)
    ).groups()
    assert float(last) < float(first) - 0.5
