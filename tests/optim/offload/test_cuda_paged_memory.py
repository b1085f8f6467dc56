"""Freeing paged state, whose use by kernels torch's pinned memory allocator does not track."""

import gc

import pytest
import torch

import fused_optim as fo
from tests.cuda_emulator import probes
from tests.support.cuda_devices import requires_emulator
from tests.support.training import get_params, make_params, save_and_load, train

pytestmark = pytest.mark.usefixtures("cuda_device")

PARAM_NUMEL, PARAM_COUNT = 5000, 6


@pytest.fixture(autouse=True)
def _collect_garbage(cuda_device):
    gc.collect()


def create_paged_optimizer():
    return train(fo.FusedAdamW(make_params([PARAM_NUMEL] * PARAM_COUNT, "cuda"), paged=True), 1)


def get_moment_addresses(optimizer):
    moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return {moment.store.encoded.data.data_ptr() for moment in moments}


def allocate_pinned_zeros(count):
    return [torch.zeros(PARAM_NUMEL, pin_memory=True) for _ in range(count)]


@requires_emulator
def test_clearing_the_state_synchronizes_once_and_frees_the_memory():
    optimizer = create_paged_optimizer()
    old_addresses = get_moment_addresses(optimizer)
    with probes.count_calls() as counts:
        optimizer.state.clear()
    assert counts.waits == 1
    assert old_addresses <= {each.data_ptr() for each in allocate_pinned_zeros(200)}


@requires_emulator
def test_loading_does_not_synchronize_per_freed_tensor():
    optimizer = create_paged_optimizer()
    saved, old_addresses = save_and_load(optimizer.state_dict(), map_location="cpu"), get_moment_addresses(optimizer)
    with probes.count_calls() as counts:
        optimizer.load_state_dict(saved)
    assert counts.waits == 3  # Before loading, for the loaded tensors, and to free the old state.
    assert old_addresses <= {each.data_ptr() for each in allocate_pinned_zeros(200)}


def test_state_can_be_freed_during_graph_capture():
    optimizer, x = create_paged_optimizer(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.state.clear()
        x += 1
    graph.replay()
    assert x == 1


@pytest.mark.parametrize("retained_count", [0, 1])
def test_freed_memory_is_not_reused_while_a_step_is_queued(retained_count):
    optimizer = create_paged_optimizer()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        optimizer.step()
    for p in get_params(optimizer)[retained_count:]:
        del optimizer.state[p]
    new_tensors = allocate_pinned_zeros(200)
    torch.cuda.synchronize()
    assert not torch.cat(new_tensors).any()


def test_new_paged_state_reuses_freed_memory():
    live_optimizer, used_addresses = create_paged_optimizer(), set()
    for _ in range(20):
        optimizer = create_paged_optimizer()
        used_addresses |= get_moment_addresses(optimizer)
        optimizer.state.clear()
    assert not used_addresses & get_moment_addresses(live_optimizer)
    assert len(used_addresses) <= 4 * PARAM_COUNT
