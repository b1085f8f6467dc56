"""4-bit state: it packs two codes per byte, so no stored tensor has the parameter's shape."""

import copy
import pickle

import pytest
import torch

import fused_optim as fo
import mta
from mta import multi_tensor_applier as apply
from mta import ops, quantized_zeros
from tests.mta.formats.test_quantized import decode_reference, dequantize, quantize
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.training import (
    clone_params,
    get_params,
    get_saved_state,
    make_params,
    save_and_load,
    set_grads,
    take_snapshot,
    train,
)


def make_int4_optimizer(params, kind=fo.FusedAdamW, **options):
    return kind(params, state_format="int4", min_quantized_size=0, **options)


def make_channels_last(device="cpu"):
    return torch.randn(9, 7, 5, 3, device=device).contiguous(memory_format=torch.channels_last)


def test_adam_takes_under_1_13_bytes_per_parameter():
    (p,) = make_params([(301, 299)])
    optimizer = train(make_int4_optimizer([p]), 1)
    live_tensors = [
        t for value in optimizer.state[p].values() if value.dim() for t in value.store.encoded.get_tensors()
    ]
    for state_tensors in (live_tensors, get_saved_state(optimizer).values()):
        assert sum(t.untyped_storage().nbytes() for t in state_tensors) <= 1.13 * p.numel()


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("outlier", [1, 30, 1e4])
def test_quantize_selects_the_nearest_code(every_backend, positive, outlier):
    values = torch.randn(1001) * torch.where(torch.arange(1001) % 32 == 7, outlier, 1)
    values = values.square() if positive else values
    codes, scales = quantize(values.to(every_backend), "int4", positive)
    decoded = dequantize(codes, scales, positive, 1001).cpu()
    all_codes = [torch.full_like(codes, code * 17 - 256 * (positive and code > 7)) for code in range(16)]
    levels = torch.stack([decode_reference("int4", positive, tensor, scales, 1001) for tensor in all_codes])
    levels = levels[1:15] if positive else torch.cat([levels[:8], levels[9:]])
    if positive:  # Distance is measured on the bit pattern, which approximates the logarithm.
        levels, values, decoded = (tensor.float().view(torch.int32).double() for tensor in (levels, values, decoded))
    # Signed codes are chosen before the scale is rounded, by up to 1/32.
    tolerance = 2**10 if positive else values.abs() / 8
    assert ((decoded - values).abs() <= (levels - values).abs().amin(0) + tolerance).all()


@pytest.mark.parametrize("length", [1, 2, 7, 33, 63, 255, 257, 1025])
@pytest.mark.parametrize("offset", [0, 1, 2])
@pytest.mark.compute_sanitizer
def test_quantize_writes_no_byte_out_of_bounds(every_backend, length, offset):
    values = torch.randn(length, device=every_backend)
    expected, scales = quantize(values, "int4", False)
    buffer = torch.full([offset + len(expected) + 8], 77, dtype=torch.uint8, device=every_backend)
    codes = buffer[offset:-8]
    apply(ops.multi_tensor_quantize, None, [[values], [codes], [scales]])
    assert_identical(codes, expected)
    assert buffer[:offset].eq(77).all() and buffer[-8:].eq(77).all()
    assert length % 2 == 0 or codes[-1] < 16


def test_each_backend_approximates_fp32(every_backend):
    (p,) = make_params([(37, 129)])
    quantized = train(make_int4_optimizer(clone_params([p], device=every_backend)), 3)
    reference = train(fo.FusedAdamW(clone_params([p])), 3)
    assert compute_relative_error([get_params(quantized)[0].cpu() - p], [get_params(reference)[0] - p]) < 0.15


@pytest.mark.parametrize("paged", [False, True])
def test_blocks_follow_the_memory_order_and_resume_exactly(device, paged):
    p = make_channels_last(device)
    flat = p.permute(0, 2, 3, 1).flatten().clone()
    optimizer, flat_optimizer = make_int4_optimizer([p], paged=paged), make_int4_optimizer([flat])
    for step in range(3):
        set_grads([p], step)
        flat.grad = p.grad.permute(0, 2, 3, 1).flatten()
        optimizer.step()
        flat_optimizer.step()
    assert_identical(p.permute(0, 2, 3, 1).flatten(), flat)
    assert_identical(
        optimizer.moments(p)["exp_avg"].permute(0, 2, 3, 1).flatten(), flat_optimizer.moments(flat)["exp_avg"]
    )
    resumed = make_int4_optimizer([p.clone()], paged=paged)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    copies = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = take_snapshot(train(optimizer, [3]))
    for other in copies:
        assert_identical(take_snapshot(train(other, [3])), expected)


def test_state_is_converted_when_the_memory_order_changes(device):
    p = make_channels_last(device)
    optimizer = train(make_int4_optimizer([p], lr=0), 4)
    before = optimizer.moments(p)
    p.data = p.data.contiguous()
    optimizer.param_groups[0]["betas"] = (1 - 1e-12, 1 - 1e-12)
    after = train(optimizer, 1).moments(p)
    assert compute_relative_error(after.values(), before.values()) < 0.25


def test_shape_mismatch_raises():
    (p,) = make_params([(64, 128)])
    optimizer = train(make_int4_optimizer([p]), 1)
    with pytest.raises(ValueError, match=r"exp_avg.int4.*shape"):
        make_int4_optimizer(make_params([(128, 64)])).load_state_dict(optimizer.state_dict())
    p.data, p.grad = p.data.view(128, 64), torch.ones(128, 64)
    with pytest.raises(ValueError, match=r"exp_avg.int4.*shape"):
        optimizer.step()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: [state[key].pop("block_order") for key in ("exp_avg", "exp_avg_sq")], "lacks 'block_order'"),
        (lambda state: state["exp_avg"].update(int4=state["exp_avg"]["int4"][1:]), "exp_avg.int4.*shape"),
        (lambda state: state["exp_avg"]["int4"].fill_(8), "holds NaN"),
        (lambda state: state["exp_avg"].update(int4=[1]), "not a tensor"),
    ],
)
def test_corrupt_checkpoint_raises(corrupt, message):
    optimizer = train(make_int4_optimizer(make_params([1001])), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    corrupt(saved["state"][0])
    before = take_snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_state_dict(saved)
    assert_identical(take_snapshot(optimizer), before)


@pytest.mark.compute_sanitizer
def test_factored_rule_approximates_fp32(device):
    class Smoothed(fo.FusedOptimizer):
        state_kinds = {"mean": "signed", "rows": "row"}

        @staticmethod
        def rule(grad, param, state, *, lr=1e-2):
            state.mean.lerp_(grad, 0.1)
            state.rows = state.mean.square().mean(-1, keepdim=True)
            return state.mean / state.rows.sqrt()

    (p,) = make_params([(67, 33)], device)
    quantized, reference = (
        train(make_int4_optimizer(clone_params([p]), Smoothed), 5),
        train(Smoothed(clone_params([p])), 5),
    )
    assert 0 < compute_relative_error([get_params(quantized)[0] - p], [get_params(reference)[0] - p]) < 0.15


def test_custom_kernel_reads_codes_in_row_major_order(device):
    @mta.kernel(quantized={"total": "signed"})
    def add(total, value, *, step):
        total.add_(value)

    value = torch.randn(33, 21, device=device).t()
    pair = quantized_zeros(value, "int4")
    apply(add, None, [[pair], [value]], 1)
    assert compute_relative_error([dequantize(*pair, False, value.numel())], [value.flatten()]) < 0.2
    with pytest.raises(ValueError, match="has 346 elements"):
        apply(add, None, [[(pair[0][1:], pair[1])], [value]], 1)
