"""CUDA-only behavior: streams, graphs, synchronization, paged state and multiple devices."""

import gc
from unittest import mock

import pytest
import torch

import fused_optim as fo
from mta.runtime import launch
from tests.optim.step import test_sparse as sparse
from tests.support.assertions import (
    assert_close,
    assert_identical,
    compute_relative_error,
    flatten_tensors,
    forbid_synchronization,
)
from tests.support.cuda_devices import requires_real_gpu
from tests.support.optimizers import NAMES_WITHOUT_SHAPED_STATE, OPTIMIZERS
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

pytestmark = pytest.mark.usefixtures("cuda_device")

OPTIONS = {"state_format": "int8", "max_grad_norm": 1.0, "percentile_clipping": 50}
SHAPES = [100_003, (64, 64), 5]


@pytest.mark.parametrize("name", NAMES_WITHOUT_SHAPED_STATE)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_step_never_synchronizes(name, unscale_first):
    optimizer = OPTIMIZERS[name](make_params(SHAPES, "cuda", torch.float16), **OPTIONS)
    scaler, one = fo.GradScaler(hysteresis=2), torch.ones((), device="cuda")
    set_grads(get_params(optimizer), 0)
    with forbid_synchronization():
        for _ in range(2):
            scaler.scale(one)
            if unscale_first:
                scaler.unscale_(optimizer)
                fo.clip_grad_norm_(get_params(optimizer), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert optimizer.state[get_params(optimizer)[0]]["step"] == 2


@pytest.mark.parametrize("name", NAMES_WITHOUT_SHAPED_STATE)
def test_graph_replay_equals_eager_steps(name):
    def run_steps(captured):
        optimizer = OPTIMIZERS[name](make_params(SHAPES, "cuda", torch.bfloat16), capturable=True, **OPTIONS)
        scaler = fo.GradScaler(init_scale=4.0, growth_interval=2)
        scaler.scale(torch.ones((), device="cuda"))

        def step():
            scaler.step(optimizer)
            scaler.update()

        set_grads(get_params(optimizer), 0)
        step()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for index in range(5):
            for p in get_params(optimizer):
                p.grad.copy_(p.grad.roll(1).nan_to_num(posinf=1))[0] = torch.inf if index == 2 else 1
            optimizer.param_groups[0]["lr"].mul_(0.9)
            graph.replay() if captured else step()
        return take_snapshot(optimizer), scaler.get_scale()

    assert_identical(run_steps(True), run_steps(False))


def test_capture_directly_after_loading():
    source, loaded = (fo.FusedSGD(make_params([9], "cuda"), lr=1.0, momentum=0.5, capturable=True) for _ in range(2))
    loaded.load_state_dict(save_and_load(train(source, 1).state_dict(), map_location="cpu"))
    (p,) = get_params(loaded)
    p.grad, before = torch.ones_like(p), p.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loaded.step()
    loaded.param_groups[0]["lr"].zero_()
    graph.replay()
    assert torch.equal(p, before)


@pytest.mark.parametrize("options", [{}, {"normuon": True, "state_format": "int8"}], ids=["default", "normuon int8"])
def test_muon_graph_replay_follows_an_lr_scheduler(options):
    def compute_update(captures):
        matrix, vector = params = make_params([(64, 128), 64], "cuda")
        initial = flatten_tensors(params)
        groups = [{"params": [matrix]}, {"params": [vector], "use_muon": False}]
        optimizer = fo.FusedMuon(groups, lr=0.02, capturable=True, max_grad_norm=1.0, **options)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        train(optimizer, 2)
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(4):
            for param in params:
                param.grad.copy_(param.grad.roll(1))
            graph.replay() if captures else optimizer.step()
            scheduler.step()
        return [flatten_tensors(params) - initial]

    expected = compute_update(captures=False)
    assert compute_relative_error(compute_update(captures=True), expected) < 1e-3


@pytest.fixture
def loaded_images(cuda_device, monkeypatch):
    """Installs a backend that has loaded no kernel yet, and lists the images that it loads."""
    from mta.backends.cuda import runtime  # It needs cuda-bindings.

    images, compile_kernel = [], runtime.compile_kernel

    def compile_and_record(*arguments, **options):
        images.append(compile_kernel(*arguments, **options))
        return images[-1]

    monkeypatch.setattr(runtime, "compile_kernel", compile_and_record)
    with mock.patch.dict(launch.BACKENDS, {torch.device("cuda", 0): runtime.create_backend(0, runtime.Tuning())}):
        yield images


def test_a_kernel_loads_during_graph_capture(loaded_images):
    (param,) = make_params([4096], "cuda")
    param.grad = torch.ones_like(param)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        norm = fo.clip_grad_norm_([param], 1.0)
    graph.replay()
    assert loaded_images
    assert_close([norm, param.grad], [torch.tensor(64.0), torch.full((4096,), 1 / 64)])


@requires_real_gpu
def test_the_ptx_fallback_matches_torch(loaded_images):
    params = make_params(range(1000, 1300), "cuda")  # Their descriptors exceed 4 KB of kernel parameters.
    expected = clone_params(params, device="cpu")
    # NVRTC has no sm_85, so it emits PTX as it does for a GPU that is newer than itself.
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 5)):
        train(fo.FusedAdamW(params, lr=0.1, max_grad_norm=1.0), 1)
    set_grads(expected, 0)
    torch.nn.utils.clip_grad_norm_(expected, 1.0)
    torch.optim.AdamW(expected, lr=0.1).step()
    assert_close(params, expected, atol=1e-5)
    assert {b".target sm_80" in image for image in loaded_images} == {True}


@pytest.mark.parametrize(
    "shape",
    [(64, 256), *(pytest.param(shape, marks=requires_real_gpu) for shape in ((1024, 4096), (64, 8192)))],
    ids=str,
)
@pytest.mark.parametrize(("rank", "noise"), [(1, 0), (1, 0.02), (4, 0), (32, 0.001)])
def test_polar_express_in_bf16_is_bounded_on_low_rank_gradients(shape, rank, noise):
    weight = torch.zeros(shape, device="cuda")
    weight.grad = (torch.randn(shape[0], rank) @ torch.randn(rank, shape[1]) + noise * torch.randn(shape)).cuda()
    fo.FusedMuon([weight], lr=1.0, ns_coefficients="polar_express", ns_dtype="bf16").step()
    update = weight.cpu().double()
    spectral_norm = torch.linalg.eigvalsh(update @ update.T)[-1].sqrt()
    assert 0.5 < spectral_norm < 1.3  # In exact arithmetic it stays below 1.15.


@pytest.mark.parametrize(
    "optimizer_class", [fo.FusedAdamW, fo.FusedMuon, fo.FusedProdigy, fo.FusedAdafactor, fo.FusedAdamWScheduleFree]
)
def test_moving_state_to_the_cpu_frees_its_gpu_memory(optimizer_class):
    def create_optimizer():
        params = make_params([(128, 512)], "cuda", torch.bfloat16)
        optimizer = optimizer_class(params, state_format="int8", ema_decay=0.9)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    def count_allocated_bytes():
        offloaded.zero_grad()
        gc.collect()
        return torch.cuda.memory_allocated()

    def move_state(device):
        for state in offloaded.state.values():
            state.update({key: value.to(device) for key, value in state.items() if torch.is_tensor(value)})

    expected, offloaded = train(create_optimizer(), 3), create_optimizer()
    baseline_bytes = count_allocated_bytes()
    train(offloaded, 2)
    state_bytes = count_allocated_bytes() - baseline_bytes
    move_state("cpu")
    assert count_allocated_bytes() - baseline_bytes < 0.1 * state_bytes
    move_state("cuda")
    train(offloaded, [2])
    assert_identical(
        [offloaded.fp32_weights(), offloaded.ema_weights()], [expected.fp32_weights(), expected.ema_weights()]
    )


def test_capture_requires_capturable():
    optimizer = train(fo.FusedAdamW(make_params([5], "cuda")), 1)
    with pytest.raises(RuntimeError, match="capturable=True"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


def test_a_step_runs_on_the_current_stream():
    p = torch.zeros(1000, device="cuda")
    p.grad = torch.zeros_like(p)
    optimizer = fo.FusedSGD([p], lr=1.0)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        p.grad.fill_(1)
        optimizer.step()
        assert p.eq(-1).all()


def test_paged_state_is_complete_when_it_is_read():
    paged, plain = (train(fo.FusedAdamW(make_params(SHAPES, "cuda"), paged=each), 1) for each in (True, False))
    plain.step()
    torch.cuda._sleep(10**8)
    paged.step()
    assert_identical(
        save_and_load(paged.state_dict()["state"][0]["exp_avg"]), plain.state_dict()["state"][0]["exp_avg"]
    )


@requires_real_gpu
@pytest.mark.skipif(
    "not config.getoption('--whole-gpu')", reason="fills the GPU's memory; pass --whole-gpu and run it alone"
)
def test_paged_state_with_gpu_memory_nearly_full():
    plain = train(fo.FusedAdamW(make_params([2**26], "cuda")), 1)
    paged = fo.FusedAdamW(make_params([2**26], "cuda"), paged=True)
    get_params(paged)[0].grad = get_params(plain)[0].grad
    plain.step()
    torch.cuda.empty_cache()
    filler = torch.empty(torch.cuda.mem_get_info()[0] - 2**27, dtype=torch.uint8, device="cuda")
    paged.step()
    paged.step()
    del filler
    assert_identical(get_params(paged), get_params(plain))


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_devices(source, target):
    first = train(fo.FusedAdamW(make_params(SHAPES, source), state_format="int8"), 3)
    second = fo.FusedAdamW(clone_params(get_params(first), device=target), state_format="int8")
    second.load_state_dict(first.state_dict())
    assert_identical(take_snapshot(second), take_snapshot(first))
    assert_close(get_params(train(second, [3])), get_params(train(first, [3])))


def test_parameters_on_several_devices_match_one_device():
    devices = ["cpu", *(f"cuda:{index}" for index in reversed(range(min(torch.cuda.device_count(), 2))))]
    single_device = fo.FusedAdamW(make_params([300] * len(devices)), max_grad_norm=1.0)
    multi_device = fo.FusedAdamW(
        [clone_params([p], device=each)[0] for p, each in zip(get_params(single_device), devices, strict=True)],
        max_grad_norm=1.0,
    )
    assert_close(get_params(train(multi_device, 3)), get_params(train(single_device, 3)))
    before = take_snapshot(multi_device)
    get_params(multi_device)[-1].grad[0] = torch.nan
    multi_device.step()
    assert_identical(take_snapshot(multi_device), before)


@pytest.mark.parametrize("optimizer_class", [*sparse.TORCH_CLASSES, sparse.SGD_WITH_MOMENTUM])
# The CUDA emulator lacks torch's kernels for coalescing a sparse tensor.
@pytest.mark.parametrize("is_coalesced", [True, pytest.param(False, marks=requires_real_gpu)])
def test_sparse_gradients_match_the_cpu(optimizer_class, is_coalesced):
    on_gpu, on_cpu = (
        optimizer_class(sparse.create_params(device), lr=0.1, max_grad_norm=1.0) for device in ("cuda", "cpu")
    )
    for step in range(3):
        sparse.train(on_cpu, [step])
        for param, cpu_param in zip(get_params(on_gpu), get_params(on_cpu), strict=True):
            param.grad = (
                cpu_param.grad.coalesce() if cpu_param.grad.is_sparse and is_coalesced else cpu_param.grad
            ).cuda()
        on_gpu.step()
    assert_close(get_params(on_gpu), get_params(on_cpu))
