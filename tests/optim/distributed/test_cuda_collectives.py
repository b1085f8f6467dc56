"""Collectives work on either device, although NCCL rejects CPU tensors and "cpu:gloo" rejects CUDA tensors."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fused_optim as fo
from fused_optim.compat import msamp
from tests.support.assertions import assert_close, assert_identical, forbid_synchronization
from tests.support.process_launcher import run_on_gpu_ranks
from tests.support.training import get_params, make_params, set_grads, train

SHAPES = [(66, 64), (6,)]


class DeviceSetup:
    """The process group supports `group_device`. `other_device` is, for example, the CPU of an offloaded model."""

    def __init__(self, group_device, other_device):
        self.group_device, self.other_device, self.rank = group_device, other_device, dist.get_rank()
        self.mesh = init_device_mesh(group_device, (2,))

    def make_offloaded_dtensor(self, tensor, placement):
        return distribute_tensor(tensor.detach(), self.mesh, [placement], src_data_rank=None).to(self.other_device)

    def make_offloaded_params(self, placement):
        params = [nn.Parameter(self.make_offloaded_dtensor(p, placement)) for p in make_params(SHAPES)]
        for p, plain in zip(params, attach_grads(make_params(SHAPES)), strict=True):
            p.grad = self.make_offloaded_dtensor(plain.grad, placement)
        return params

    def assert_shards(self, shards, full, **tolerances):
        expected = [tensor.chunk(2)[self.rank] for tensor in full]
        assert_close([tensor.to_local() for tensor in shards], expected, **tolerances)


def attach_grads(params):
    set_grads(params, 0)
    return params


def compute_grad_norm(params):
    return torch.nn.utils.get_total_norm([p.grad for p in params])


def check_rank_without_parameters(setup):
    params = attach_grads(make_params(SHAPES, setup.group_device))
    optimizer = fo.FusedAdamW([{"params": [] if setup.rank else params}], max_grad_norm=1.0)
    optimizer.sharded_over = dist.group.WORLD
    optimizer.step()
    assert_close([optimizer.grad_norm], [compute_grad_norm(params)])


def check_clipping_with_an_empty_rank(setup):
    params = attach_grads(make_params(SHAPES, setup.group_device))
    expected = compute_grad_norm(params)
    assert_close([fo.clip_grad_norm_([] if setup.rank else params, 1.0, sharded_over=dist.group.WORLD)], [expected])


def check_offloaded_plain_shards(setup):
    params = attach_grads(make_params(SHAPES, setup.other_device))
    expected = math.sqrt(1 + 2**2) * compute_grad_norm(params)
    set_grads(params, 0, size=1 + setup.rank)
    optimizer = fo.FusedAdamW(params, max_grad_norm=1.0, sharded_over=dist.group.WORLD)
    optimizer.step()
    assert_close([optimizer.grad_norm], [expected])


def check_steady_state_step_does_not_synchronize(setup):
    if setup.group_device == "cuda":
        shards = [nn.Parameter(distribute_tensor(p.detach(), setup.mesh, [Shard(0)])) for p in make_params(SHAPES)]
        for p in shards:
            p.grad = p.detach().clone()
        plain = attach_grads(make_params(SHAPES, "cuda", seed=setup.rank))
        optimizer = fo.FusedLAMB(shards + plain, max_grad_norm=1.0, sharded_over="world")
        optimizer.step()
        # The collectives are mocked, because gloo, which emulates NCCL, always blocks the host.
        with forbid_synchronization(), mock.patch.object(dist, "all_reduce") as all_reduce:
            optimizer.step()
        assert all_reduce.call_count == 3  # The norm takes one for the mesh and one for the group, and LAMB one more.


def check_scaler_with_parameters_on_both_devices(setup):
    for optimizer_class, dtype, unscale_first in (
        (fo.FusedAdamW, torch.float32, False),
        (fo.FusedAdamW, torch.float32, True),
        (torch.optim.AdamW, torch.float64 if setup.rank else torch.float32, False),
    ):
        params = attach_grads(
            [*make_params([5], setup.other_device, dtype), *make_params([5], setup.group_device, dtype)]
        )
        before = [p.detach().clone() for p in params]
        optimizer, scaler = optimizer_class(params), fo.GradScaler(init_scale=8.0)
        scaler.scale(torch.ones((), device="cuda"))
        params[1].grad[0] = math.inf if setup.rank else 1
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_identical(params, before)
        assert scaler.get_scale() == 4


def check_norms_and_scales_of_offloaded_dtensors(setup):
    for optimizer_class, options in (
        (fo.FusedAdamW, {"max_grad_norm": 1.0}),
        (fo.FusedLAMB, {}),
        (fo.FusedNovoGrad, {"norm_type": 0}),
        (fo.FusedSGD, {"lr": 0.1, "momentum": 0.9, "state_format": "fp16", "block_wise": False}),
    ):
        fused = optimizer_class(setup.make_offloaded_params(Shard(0)), **options)
        unsharded = optimizer_class(
            attach_grads(make_params(SHAPES, setup.other_device)), sharded_over="replicated", **options
        )
        for optimizer in (fused, unsharded):
            optimizer.step()
        setup.assert_shards(get_params(fused), get_params(unsharded))


def check_offloaded_state_converts_to_a_per_tensor_scale(setup):
    fused = fo.FusedAdamW(setup.make_offloaded_params(Shard(0)), state_format="fp16", block_wise=False)
    unsharded = fo.FusedAdamW(make_params(SHAPES, setup.other_device), state_format="fp16", block_wise=False)
    saved = train(fo.FusedAdamW(make_params(SHAPES)), 1).state_dict()
    for optimizer in (fused, unsharded):
        optimizer.load_state_dict(saved)
    moments = [optimizer.moments(get_params(optimizer)[0]).values() for optimizer in (fused, unsharded)]
    setup.assert_shards(*moments, rtol=0, atol=0)


def check_offloaded_partial_gradients(setup):
    for clip_first in (False, True):
        params, plain = setup.make_offloaded_params(Replicate()), attach_grads(make_params(SHAPES))
        for p, full in zip(params, plain, strict=True):
            p.grad = DTensor.from_local(full.grad * (0.25, 0.75)[setup.rank], setup.mesh, [Partial()]).to(
                setup.other_device
            )
        for param_list in (params, plain):
            if clip_first:
                fo.clip_grad_norm_(param_list, 1.0)
            fo.FusedSGD(param_list, lr=1.0).step()
        assert_close([p.to_local() for p in params], plain)


def check_resharding_of_offloaded_state(setup):
    source, unsharded = (
        fo.FusedAdamW(setup.make_offloaded_params(Shard(0))),
        train(fo.FusedAdamW(make_params(SHAPES)), 1),
    )
    source.step()
    for params in (make_params(SHAPES, setup.other_device), setup.make_offloaded_params(Replicate())):
        loaded = fo.FusedAdamW(params)
        loaded.load_state_dict(source.state_dict())
        assert_close(
            [loaded.state[p]["exp_avg"] for p in params], [state["exp_avg"] for state in unsharded.state.values()]
        )
        loaded.load_fp32_weights(source.fp32_weights())
        assert_close([p.to_local() if isinstance(p, DTensor) else p for p in params], get_params(unsharded))


def check_msamp_collectives(setup):
    def make_local_tensor():
        return torch.full((3,), 1.0 + setup.rank, device=setup.other_device)

    msamp.TensorDist.broadcast(broadcast := make_local_tensor(), 1)
    msamp.TensorDist.all_reduce_sum(summed := make_local_tensor())
    msamp.TensorDist.all_reduce_avg(averaged := make_local_tensor())
    assert [tensor.tolist() for tensor in (broadcast, summed, averaged)] == [[2] * 3, [3] * 3, [1.5] * 3]
    assert msamp.tensor.cast(make_local_tensor(), msamp.Dtypes.kfloat8_e4m3, sync=True).meta.amax[0] == 2


CASES = [
    check_rank_without_parameters,
    check_clipping_with_an_empty_rank,
    check_offloaded_plain_shards,
    check_steady_state_step_does_not_synchronize,
    check_scaler_with_parameters_on_both_devices,
    check_norms_and_scales_of_offloaded_dtensors,
    check_offloaded_state_converts_to_a_per_tensor_scale,
    check_offloaded_partial_gradients,
    check_resharding_of_offloaded_state,
    check_msamp_collectives,
]


def _run_cases(cases, group_device, other_device, is_other_device_rejected):
    if is_other_device_rejected:
        with pytest.raises(RuntimeError, match=f"No backend type associated with device type {other_device}"):
            dist.all_reduce(torch.ones(1, device=other_device))
    setup = DeviceSetup(group_device, other_device)
    for case in cases:
        case(setup)


@pytest.mark.parametrize(
    ("backend", "group_device", "other_device"),
    [
        ("nccl", "cuda", "cpu"),
        pytest.param("cpu:gloo", "cpu", "cuda", marks=pytest.mark.exhaustive),
        pytest.param("cpu:gloo,cuda:nccl", "cuda", "cpu", marks=pytest.mark.exhaustive),
    ],
)
def test_collectives_accept_tensors_on_either_device(cuda_device, backend, group_device, other_device):
    """The cases share their processes, which take seconds to start."""
    if "nccl" in backend and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    run_on_gpu_ranks(2, backend, _run_cases, CASES, group_device, other_device, "," not in backend)
