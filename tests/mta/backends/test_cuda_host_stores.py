"""Stores to paged state must fill whole 32-byte sectors, since partial ones cross PCIe at a fifth of its bandwidth."""

from collections import Counter, defaultdict

import pytest
import torch

import fused_optim as fo
from tests.cuda_emulator import probes
from tests.support.assertions import assert_identical
from tests.support.cuda_devices import requires_emulator
from tests.support.formats import QUANTIZED_FORMATS
from tests.support.training import set_grads, take_snapshot, train

SECTOR_BYTES, WARP_SIZE = 32, 32
# Full tiles, and then a partial one that ends on a sector in every format.
ELEMENT_COUNT = 17 * 256 + 64


def group_by_instruction(stores):
    """Between two barriers, the emulator runs a warp's lanes in order. Their n-th stores are one instruction."""
    instructions, store_counts, interval, previous = defaultdict(list), Counter(), 0, -1
    for thread, address, byte_count in stores:
        interval += thread < previous or thread // WARP_SIZE != previous // WARP_SIZE
        instructions[interval, store_counts[interval, thread]].append(range(address, address + byte_count))
        store_counts[interval, thread] += 1
        previous = thread
    return instructions.values()


def get_pinned_tensors(optimizer):
    (state,) = optimizer.state.values()
    tensors = [value.store.encoded.data if hasattr(value, "store") else value for value in state.values()]
    return [tensor for tensor in tensors if tensor.is_pinned()]


def make_optimizer(dtype, offset, element_count=ELEMENT_COUNT, **options):
    torch.manual_seed(0)
    weight = torch.randn(offset + element_count).to("cuda", dtype)[offset:].requires_grad_()
    return train(fo.FusedAdamW([weight], **options), 1)


@requires_emulator
@pytest.mark.parametrize(
    ("dtype", "offset", "options", "tensor_count"),
    [
        *[(torch.float32, 0, {"state_format": name}, 2) for name in ("fp32", *QUANTIZED_FORMATS)],
        (torch.float32, 1, {}, 2),
        (torch.float32, 0, {"skip_zeros": True}, 2),
        (torch.float32, 0, {"ema_decay": 0.9}, 3),
        (torch.bfloat16, 0, {}, 3),
        (torch.float16, 0, {}, 3),
    ],
    ids=str,
)
def test_each_store_instruction_fills_whole_sectors(dtype, offset, options, tensor_count, cuda_device):
    optimizer = make_optimizer(dtype, offset, paged=True, **options)
    set_grads(optimizer.param_groups[0]["params"], 1)
    torch.cuda.synchronize()
    with probes.record_stores() as stores:
        optimizer.step()
        torch.cuda.synchronize()

    filled_sectors = set()
    for ranges in group_by_instruction(stores):
        byte_counts = Counter(address // SECTOR_BYTES for addresses in ranges for address in addresses)
        filled_sectors.update(sector for sector, byte_count in byte_counts.items() if byte_count == SECTOR_BYTES)
    tensors = get_pinned_tensors(optimizer)
    assert len(tensors) == tensor_count
    for tensor in tensors:
        first_sector = tensor.data_ptr() // SECTOR_BYTES
        assert filled_sectors >= set(range(first_sector, first_sector + tensor.nbytes // SECTOR_BYTES))


@pytest.mark.parametrize("element_count", [3, 127, 130, 256 + 133])
def test_paged_partial_tiles_equal_device_state(element_count, cuda_device):
    paged, resident = (make_optimizer(torch.float16, 1, element_count, paged=paged) for paged in (True, False))
    assert_identical(take_snapshot(train(paged, [1])), take_snapshot(train(resident, [1])))
