"""Very large tensors, long runs, threads, forks and signals."""

import ctypes
import math
import multiprocessing
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import fused_optim as fo
from mta import multi_tensor_applier as apply
from mta import ops
from tests.support.assertions import assert_identical
from tests.support.cuda_devices import requires_real_gpu
from tests.support.training import get_params, make_params, set_grads, take_snapshot, train

DEVICES = ["cpu", pytest.param("cuda", marks=requires_real_gpu)]
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def read_available_bytes():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable"))


@requires_linux
@pytest.mark.exhaustive
@pytest.mark.parametrize("device_type", DEVICES)
def test_more_than_2_to_the_31_elements(device_type):
    size = 2**31 + 5
    if (read_available_bytes() if device_type == "cpu" else torch.cuda.mem_get_info()[0]) < 6.7 * size:
        pytest.skip("needs 15 GB of free memory")
    # The weight is its own gradient, which saves 4 GB.
    p = torch.ones(size, dtype=torch.bfloat16, device=device_type)
    p.grad = p.detach()
    optimizer = fo.FusedAdam([p], lr=0.5, state_format="int8", master_weights=False, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(math.sqrt(size), rel=1e-7)
    assert torch.stack(p.aminmax()).eq(0.5).all()
    assert torch.stack(optimizer.state_dict()["state"][0]["exp_avg"]["int8"].aminmax()).eq(127).all()
    p[2**31] = 4096
    apply(ops.multi_tensor_scale, None, [[p], [p]], 4.0)
    assert p[[0, 2**31 - 1, 2**31, -1]].tolist() == [2, 2, 16384, 2]
    assert apply(ops.multi_tensor_l2norm, None, [[p]])[0].item() == pytest.approx(
        math.sqrt(4 * (size - 1) + 16384**2), rel=1e-7
    )


@pytest.mark.parametrize("device_type", DEVICES)
def test_the_norm_of_100_million_elements(device_type):
    block = torch.rand(10**6, device=device_type) + 0.1
    (norm,), _ = apply(ops.multi_tensor_l2norm, None, [[block.repeat(100)]])
    assert norm.item() == pytest.approx(10 * block.double().norm().item(), rel=1e-7)


def count_allocated_bytes():
    """Of malloc. The resident size would also count free memory that the kernel merges into huge pages."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = type("mallinfo2", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    _, _, _, _, mapped_bytes, _, _, heap_bytes, _, _ = mallinfo2().sizes
    return mapped_bytes + heap_bytes


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's statistics")
def test_memory_does_not_grow_with_the_step_count():
    step_count = 10_000
    params = [torch.zeros(8), torch.zeros(4, 4, dtype=torch.bfloat16)[:, ::2]]
    optimizer = train(fo.FusedAdamW(params, lr=torch.tensor(1e-3), max_grad_norm=1.0), 1000)
    tracked_objects = [*params, params[0].grad, optimizer.state[params[0]], *optimizer.state[params[0]].values()]
    reference_counts = [sys.getrefcount(each) for each in tracked_objects]
    allocated_bytes, object_count = count_allocated_bytes(), sys.getallocatedblocks()
    for _ in range(step_count):
        optimizer.step()
    # A leak of one allocation per step would add at least 32 bytes or one object.
    assert count_allocated_bytes() - allocated_bytes < 10 * step_count
    assert sys.getallocatedblocks() - object_count < step_count / 3
    assert [sys.getrefcount(each) for each in tracked_objects] == reference_counts


def test_two_threads_with_an_optimizer_each(device):
    def create_optimizer():
        return fo.FusedAdamW(make_params([70_000, 9], device), state_format="int8", max_grad_norm=1.0)

    optimizers = [create_optimizer(), create_optimizer()]
    threads = [threading.Thread(target=train, args=(optimizer, 10)) for optimizer in optimizers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical(
        [take_snapshot(optimizer) for optimizer in optimizers], [take_snapshot(train(create_optimizer(), 10))] * 2
    )


@requires_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_step_after_fork():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        optimizer = train(fo.FusedAdamW(make_params([10**6])), 1)
        (p,) = get_params(optimizer)
        before = p.share_memory_().clone()
        child = multiprocessing.get_context("fork").Process(target=optimizer.step, daemon=True)
        child.start()
        child.join(60)
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0
    assert p.ne(before).all()


@requires_linux
def test_keyboard_interrupt_never_leaves_a_partial_step():
    def create_optimizer():
        params = [*make_params([20_000] * 20, dtype=torch.bfloat16), torch.ones(90, 90)[:, ::2]]
        set_grads(params, 0)
        return fo.FusedLAMB(params, state_format="int8", block_wise=False, max_grad_norm=1.0, percentile_clipping=50)

    interrupted, uninterrupted = create_optimizer(), create_optimizer()
    interrupted.step()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + attempt), 0.5)
                while True:
                    interrupted.step()
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        torch.set_grad_enabled(True)
    for _ in range(int(interrupted.state[get_params(interrupted)[0]]["step"])):
        uninterrupted.step()
    assert_identical(take_snapshot(interrupted), take_snapshot(uninterrupted))


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_a_processor_without_avx():
    program = """
import sys
sys.modules["numpy"] = None  # Its BLAS uses AVX under the emulator.
import torch, mta
x = [torch.full([70000], 3.0) for _ in range(4)]
mta.ops.multi_tensor_adam(0, None, [[t] for t in x], 1.0, 0.0, 0.0, 0.0, 1, 1, 1, 0.0)
mta.ops.multi_tensor_quantize(0, None, [[t] for t in (x[1], *mta.quantized_zeros(x[1]))])
print(mta.instruction_sets(), x[1][-1].item())
"""
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", program]
    assert (
        subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}) == "['baseline'] 2.0\n"
    )
