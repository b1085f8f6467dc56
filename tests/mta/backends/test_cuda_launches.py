"""How passes become launches, and how the backend uses the CUDA driver."""

import subprocess
import sys
import threading

import pytest
import torch

import fused_optim as fo
from mta import multi_tensor_applier as apply
from mta import ops
from mta.runtime.launch import BACKENDS
from tests.cuda_emulator import host_compiler, probes
from tests.support.assertions import assert_identical
from tests.support.cuda_devices import requires_emulator
from tests.support.training import get_params, make_params, take_snapshot, train

pytestmark = pytest.mark.usefixtures("cuda_device")

ADAM_ARGUMENTS = (1e-3, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)


def clear_backends():
    """The backend queries the driver version once, and loads each kernel once."""
    BACKENDS.clear()


def capture_single_launch(op, lists, *arguments):
    """Captures the op in a graph that is never replayed, so the emulator never commits the tensors' memory."""
    with probes.count_calls() as counts, torch.cuda.graph(torch.cuda.CUDAGraph()):
        apply(op, None, lists, *arguments)
    assert counts.launches == 1
    return probes.get_last_launch()


@requires_emulator
def test_llama_7b_is_one_launch():
    layer = [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2
    sizes = [32000 * 4096] * 2 + [4096] + 32 * layer
    tensor_lists = [[torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in sizes] for _ in range(4)]
    launch = capture_single_launch(ops.multi_tensor_adam, tensor_lists, *ADAM_ARGUMENTS)
    assert (len(sizes), launch.blocks) == (291, sum(-(-size // 8192) for size in sizes))
    assert len(launch.table) <= 32764


@requires_emulator
def test_sizes_have_64_bits():
    huge = torch.empty(2**32 + 5, dtype=torch.bfloat16, device="cuda")
    launch = capture_single_launch(ops.multi_tensor_scale, [[huge], [huge]], 2.0)
    assert (launch.blocks, len(launch.table)) == (2**19 + 1, 4096)
    assert (2**32 + 5).to_bytes(8, "little") in launch.table


@requires_emulator
@pytest.mark.parametrize(
    ("options", "expected"), [({}, 2), ({"max_grad_norm": 1.0}, 4), ({"percentile_clipping": 5, "max_unorm": 1.0}, 7)]
)
def test_launch_count_for_gpt2(options, expected):
    params = make_params([8] * 148, "cuda", torch.bfloat16)
    optimizer = fo.FusedAdamW([{"params": params[:50]}, {"params": params[50:], "weight_decay": 0}], **options)
    optimizer.override(params[::10], lr=0.1)
    with probes.count_calls() as counts:
        train(optimizer, 1)
    assert counts.launches == expected


def test_lists_longer_than_one_table():
    def train_on(device):
        params = make_params([0 if index % 97 == 0 else 3 for index in range(700)], device)
        groups = [{"params": params[start : start + 7], "lr": 0.1 + start} for start in range(0, 700, 7)]
        return get_params(train(fo.FusedLAMB(groups, max_grad_norm=1.0), 1))

    torch.testing.assert_close([p.cpu() for p in train_on("cuda")], train_on("cpu"), rtol=1e-4, atol=1e-3)


@requires_emulator
def test_driver_before_12_1_uses_4_kb_tables(request):
    clear_backends()
    request.addfinalizer(clear_backends)
    x = [torch.ones(2, device="cuda") for _ in range(200)]
    with probes.set_driver_version(12000), probes.count_calls() as counts:
        apply(ops.multi_tensor_scale, None, [x, x], 3.0)
    assert torch.cat(x).eq(3).all()
    assert counts.launches == 3


@requires_emulator
def test_launches_follow_the_device_and_the_stream_from_any_thread():
    streams = [torch.cuda.Stream(1), torch.cuda.default_stream(0), torch.cuda.Stream(1)]
    tensors, observed = [torch.ones(2, device=stream.device) for stream in streams], []

    def launch_scale(x):
        depth = probes.get_context_depth()
        apply(ops.multi_tensor_scale, None, [[x], [x]], 2.0)
        observed.append(
            (probes.get_last_launch().device, probes.get_last_launch().stream, probes.get_context_depth() - depth)
        )

    def launch_on_each_stream():
        launch_scale(first)  # The new thread has no context yet.
        for stream, x in zip(streams, tensors, strict=True):
            with torch.cuda.stream(stream), torch.cuda.device(1 - stream.device.index):
                launch_scale(x)

    first = torch.ones(2, device="cuda:1")
    torch.cuda.synchronize(1)
    thread = threading.Thread(target=launch_on_each_stream)
    thread.start()
    thread.join()
    assert observed == [(1, 0, 0), *((stream.device.index, stream.cuda_stream, 0) for stream in streams)]
    for index in range(2):
        torch.cuda.synchronize(index)
    assert [x.tolist() for x in (first, *tensors)] == [[2, 2]] * 4


@requires_emulator
def test_module_load_failure_leaves_the_state_unchanged(monkeypatch):
    def fail_to_build(source, *args, build=host_compiler.build_shared_library):
        return "no such module" if "run_scalar_bodies" in source else build(source, *args)

    optimizer = train(fo.FusedAdamW(make_params([9], "cuda")), 1)
    before, depth = take_snapshot(optimizer), probes.get_context_depth()
    clear_backends()
    monkeypatch.setattr(host_compiler, "build_shared_library", fail_to_build)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_IMAGE"):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), before)
    assert probes.get_context_depth() == depth


@requires_emulator
@pytest.mark.parametrize(
    ("options", "failing_launch"),
    [
        ({}, 1),
        *(({"max_grad_norm": 1.0, "percentile_clipping": 5, "max_unorm": 1.0}, index) for index in range(1, 7)),
    ],
)
def test_nothing_runs_after_a_failed_launch(options, failing_launch):
    # The second parameter goes through a temporary, which is copied back after the last launch.
    optimizer = train(fo.FusedAdamW([*make_params([9], "cuda"), torch.ones(18, device="cuda")[::2]], **options), 1)
    before, depth = take_snapshot(optimizer), probes.get_context_depth()
    with (
        probes.count_calls() as counts,
        probes.fail_launch(failing_launch),
        pytest.raises(RuntimeError, match="OUT_OF_RES"),
    ):
        optimizer.step()
    assert counts.launches == failing_launch - 1
    assert_identical(take_snapshot(optimizer), before)
    assert probes.get_context_depth() == depth


def test_without_cuda_bindings_the_error_names_the_package():
    script = "import sys, torch; sys.modules['cuda'] = sys.modules['cuda.bindings'] = None; import mta.backends.cuda"
    message = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    major = torch.version.cuda.split(".")[0]
    assert f'pip install "cuda-bindings=={major}.*"' in message
    assert f"extra cu{major}" in message


def test_rocm_build_of_torch_raises(monkeypatch):
    (param,) = make_params([8], "cuda")
    param.grad, before = torch.ones_like(param), param.detach().clone()
    clear_backends()
    monkeypatch.setattr(torch.version, "hip", "7.2")
    for call in (fo.FusedAdamW([param]).step, lambda: apply(ops.multi_tensor_l2norm, None, [[param]])):
        with pytest.raises(TypeError, match="AMD GPUs are not supported"):
            call()
    assert torch.equal(param, before)
