"""The gradients after a scaled step, and how the loss scale propagates through wrappers."""

import itertools
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import fused_optim as fo
from fused_optim.compat import colossalai, msamp
from fused_optim.compat.apex import optimizers as apex
from tests.support.assertions import assert_close, assert_identical, forbid_synchronization
from tests.support.formats import FLOAT_DTYPES
from tests.support.optimizers import OPTIMIZERS
from tests.support.process_launcher import run_on_ranks
from tests.support.training import (
    ForwardingWrapper,
    clone_params,
    get_params,
    make_params,
    set_grads,
    take_snapshot,
    train,
)

SCALE = 1024.0
SCALERS = [torch.amp.GradScaler, fo.GradScaler]


def make_initialized_scaler(scaler_class, device, scale=SCALE, **options):
    scaler = scaler_class(device, init_scale=scale, **options)
    scaler.scale(torch.ones((), device=device))
    return scaler


def compute_unscaled_grads(params, scale=SCALE):
    return [(p.grad.cpu().float() * (1 / scale)).to(p.grad.dtype) for p in params]


def get_grads(params):
    return [p.grad for p in params]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.compute_sanitizer
def test_gradients_are_left_unscaled_and_unclipped(every_backend, dtype, overflows):
    params = make_params([33_000, 0, (), 7, 257], every_backend, dtype)
    set_grads(params, 0, 3.0)
    params[-1].grad[1] = math.inf if overflows else 1
    optimizer, expected = fo.FusedAdamW(params, max_grad_norm=1e-3), compute_unscaled_grads(params, 1000.0)
    versions = [p.grad._version for p in params]
    make_initialized_scaler(fo.GradScaler, every_backend, 1000.0).step(optimizer)
    assert_identical(get_grads(params), expected)
    assert optimizer.step_skipped.item() is overflows
    assert all(p.grad._version > version for p, version in zip(params, versions, strict=True))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("options", [{}, {"state_format": "int8", "skip_zeros": True, "maximize": True}], ids=str)
def test_every_optimizer_gives_the_same_result_under_both_scalers(name, options):
    fused, baseline = (make_params([5000, 3]) for _ in range(2))
    for params in (fused, baseline):
        set_grads(params, 0, SCALE)
        params[0].grad[256:1024] = 0
    optimizers = [OPTIMIZERS[name](params, **options) for params in (fused, baseline)]
    for scaler_class, optimizer in zip(SCALERS[::-1], optimizers, strict=True):
        make_initialized_scaler(scaler_class, "cpu").step(optimizer)
    assert_identical(get_grads(fused), get_grads(baseline))
    assert_identical(*map(take_snapshot, optimizers))


def test_leave_grads_scaled_affects_only_the_gradients(device):
    optimizers = [fo.FusedAdamW(make_params([300], device)) for _ in range(2)]
    for optimizer, leave_grads_scaled in zip(optimizers, (False, True), strict=True):
        set_grads(get_params(optimizer), 0, SCALE)
        make_initialized_scaler(fo.GradScaler, device, leave_grads_scaled=leave_grads_scaled).step(optimizer)
    (plain,), (scaled,) = (get_grads(get_params(optimizer)) for optimizer in optimizers)
    assert_identical(scaled, plain * SCALE)
    assert scaled._version == 0
    assert_identical(*map(take_snapshot, optimizers))


@pytest.mark.parametrize(("dtype", "options"), [(torch.float16, {}), (torch.float32, {"capturable": True})], ids=str)
def test_step_unscales_gradients_when_torch_scaler_delegates_it(device, dtype, options):
    params = make_params([300], device, dtype)
    set_grads(params, 0, SCALE)
    expected = compute_unscaled_grads(params)
    make_initialized_scaler(torch.amp.GradScaler, device).step(fo.FusedAdamW(params, **options))
    assert_identical(get_grads(params), expected)


GRADIENT_LAYOUTS = {
    "transposed": lambda x: [x[:600].view(30, 20).T, x[600:].view(20, 30)],
    "strided": lambda x: [x[::2].view(20, 30), x[1::2].view(20, 30)],
    "aliased": lambda x: [x[:600].view(20, 30)] * 2,
    "overlapping": lambda x: [x[:600].view(20, 30), x[599:1199].view(20, 30)],
    "aliased, one transposed": lambda x: [x[:600].view(20, 30), x[:600].view(30, 20).T],
    "expanded": lambda x: [x[0].expand(20, 30), x[:30].expand(20, 30)],
}


@pytest.mark.parametrize("layout", GRADIENT_LAYOUTS)
@pytest.mark.parametrize("overflows", [False, True])
def test_gradients_in_any_layout_are_unscaled_once(device, layout, overflows):
    params, buffer = make_params([(20, 30)] * 2, device), torch.randn(1200).to(device)
    buffer[0] = math.inf if overflows else 1
    params[0].grad, params[1].grad = GRADIENT_LAYOUTS[layout](buffer)
    expected, before = compute_unscaled_grads(params), clone_params(params, device="cpu")
    make_initialized_scaler(fo.GradScaler, device).step(fo.FusedSGD(params, lr=100.0))
    assert_identical([p.grad.cpu() for p in params], expected)
    assert_close(params, before if overflows else [p - 100 * grad for p, grad in zip(before, expected, strict=True)])


def test_graph_replay_unscales_without_host_sync(cuda_device):
    params = make_params([(20, 30)] * 2, "cuda")
    params[0].grad, params[1].grad = GRADIENT_LAYOUTS["transposed"](buffer := torch.ones(1200, device="cuda"))
    optimizer, scaler = (
        fo.FusedAdamW(params, capturable=True),
        make_initialized_scaler(fo.GradScaler, "cuda", growth_interval=1),
    )
    with forbid_synchronization():
        scaler.step(optimizer)
        scaler.update()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scaler.step(optimizer)
        scaler.update()
    for scale in (2 * SCALE, 4 * SCALE):
        buffer.fill_(3 * scale)
        graph.replay()
        assert buffer.eq(3).all()


def _step_with_dtensor_gradients():
    mesh = init_device_mesh("cpu", (2,))
    params = [
        DTensor.from_local(torch.zeros(5), mesh, [placement]).requires_grad_() for placement in (Shard(0), Replicate())
    ]
    for p, placement in zip(params, (Shard(0), Partial()), strict=True):
        p.grad = DTensor.from_local(torch.full((5,), SCALE), mesh, [placement])
    make_initialized_scaler(fo.GradScaler, "cpu").step(fo.FusedSGD(params, lr=1.0))
    return [tensor.full_tensor().unique().item() for tensor in (*params, *get_grads(params))]


def test_sharded_and_partial_gradients_are_unscaled():
    assert run_on_ranks(2, _step_with_dtensor_gradients) == [[-1, -2, 1, 2]] * 2


def test_msamp_gradients_are_unscaled():
    model = msamp.LinearReplacer.replace(torch.nn.Linear(4, 4))
    scaler = fo.GradScaler("cpu", init_scale=SCALE)
    scaler.scale(model(torch.ones(1, 4)).float().sum()).backward()
    scaler.step(msamp.LBAdamW(model.parameters()))
    assert [p.grad.float().unique().item() for p in model.parameters()] == [1, 1]


def test_adapter_divisor_combines_with_the_loss_scale():
    for optimizer_class, arguments in ((apex.FusedSGD, {}), (colossalai.FusedAdam, {"div_scale": 8})):
        fused, plain = (optimizer_class(make_params([9]), lr=0.1) for _ in range(2))
        fused.most_recent_scale = 8
        set_grads(get_params(fused), 0, 8 * SCALE)
        make_initialized_scaler(fo.GradScaler, "cpu").step(fused, **arguments)
        train(plain, 1)
        assert_identical(*([get_params(optimizer), list(optimizer.state.values())] for optimizer in (fused, plain)))


@pytest.mark.parametrize("scaler_class", SCALERS)
@pytest.mark.parametrize("cause", ["fp16", "frozen fp16", "capturable"])
@pytest.mark.parametrize("depth", [1, 2])
def test_scale_and_overflow_flag_propagate_through_wrappers(device, scaler_class, cause, depth):
    p = torch.zeros(3, device=device, dtype=torch.float16 if cause == "fp16" else None, requires_grad=True)
    frozen = [torch.zeros(3, device=device, dtype=torch.float16)] if cause == "frozen fp16" else []
    optimizer = fo.FusedSGD([p, *frozen], lr=0.125, capturable=cause == "capturable")
    for _ in range(depth):
        optimizer = ForwardingWrapper(optimizer)
    scaler, observed = scaler_class(device, init_scale=SCALE), []
    for magnitude in (1.0, math.inf, 1.0):
        p.grad = scaler.scale(torch.full((3,), magnitude, device=device)).to(p.dtype)
        scaler.step(optimizer)
        scaler.update()
        observed.append((p[0].item(), scaler.get_scale()))
    assert observed == [(-0.125, SCALE), (-0.125, SCALE / 2), (-0.25, SCALE / 2)]


@pytest.mark.filterwarnings("ignore")
def test_scale_propagates_through_a_wrapper_under_torch_compile():
    p = torch.zeros(3, dtype=torch.float16)
    p.grad = torch.full_like(p, SCALE)
    optimizer, scaler = (
        ForwardingWrapper(fo.FusedSGD([p], lr=0.125)),
        make_initialized_scaler(torch.amp.GradScaler, "cpu"),
    )
    torch.compile(lambda: scaler.step(optimizer), backend="eager")()
    assert p.eq(-0.125).all()


def clip_grads(optimizer, *_):
    torch.nn.utils.clip_grad_norm_(get_params(optimizer), 0.5)


class ClippingSGD(fo.FusedSGD):
    def step(self):
        clip_grads(self)
        return super().step()


class ClippingWrapper(ForwardingWrapper):
    def step(self):
        clip_grads(self)
        return super().step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("scaler_class", "clip_site"),
    [*itertools.product(SCALERS, ["subclass", "hook", "wrapped hook"]), (fo.GradScaler, "wrapper")],
)
def test_step_overrides_and_pre_hooks_get_unscaled_gradients(scaler_class, clip_site, dtype):
    p = torch.zeros(2, dtype=dtype)
    p.grad = torch.tensor([SCALE, 2**-20], dtype=dtype)  # fp16 cannot hold the second value once it is unscaled.
    optimizer = inner = (ClippingSGD if clip_site == "subclass" else fo.FusedSGD)([p], lr=1.0)
    if "hook" in clip_site:
        optimizer.register_step_pre_hook(clip_grads)
    if "wrap" in clip_site:
        optimizer = (ClippingWrapper if clip_site == "wrapper" else ForwardingWrapper)(optimizer)
    make_initialized_scaler(scaler_class, "cpu").step(optimizer)
    assert_close(inner.fp32_weights(), [torch.tensor([-0.5, -(2**-31)])], atol=0)
    assert p.grad.dtype == dtype and p.grad[0].item() == pytest.approx(0.5, rel=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_lr_scheduler_causes_no_host_sync(cuda_device):
    optimizer, scaler = (
        train(fo.FusedAdamW(make_params([5], "cuda")), 1),
        make_initialized_scaler(fo.GradScaler, "cuda"),
    )
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with forbid_synchronization():
        scaler.step(optimizer)
    assert optimizer.step_skipped.item() is False
