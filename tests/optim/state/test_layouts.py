"""Steps are correct for any tensor size, stride and alignment."""

import itertools

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.formats import FLOAT_DTYPES
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import clone_params, get_params, make_params, set_grads, take_snapshot, train


def assert_matches_torch(params, relayout_grad=lambda grad: grad, steps=3):
    fused, reference = (
        fo.FusedAdamW(params, lr=0.01),
        torch.optim.AdamW(clone_params(params, torch.float64, "cpu"), lr=0.01),
    )
    for step in range(steps):
        set_grads(params, step)
        for p in params:
            p.grad = relayout_grad(p.grad)
        fused.step()
    train(reference, steps)
    assert_close(params, get_params(reference))
    for key in ("exp_avg", "exp_avg_sq", "step"):
        assert_close([fused.state[p][key] for p in params], [reference.state[p][key] for p in get_params(reference)])


def test_transposed_gradient(device):
    assert_matches_torch(make_params([(64, 96)], device), lambda grad: grad.T.contiguous().T)


def test_parameters_that_are_views_of_one_buffer(device):
    buffer = torch.randn(64, 192, device=device)
    left, right, address = buffer[:, :96], buffer[:, 96:].clone(), buffer.data_ptr()
    assert_matches_torch([left])
    assert torch.equal(buffer[:, 96:], right)
    assert left.data_ptr() == address
    assert_matches_torch([left, buffer[:, 96:]])


@pytest.mark.parametrize(
    ("shape", "memory_format"), [((4, 3, 5, 5), torch.channels_last), ((4, 3, 2, 5, 5), torch.channels_last_3d)]
)
@pytest.mark.parametrize("converted_tensors", ["param", "grad", "both"])
def test_channels_last(device, shape, memory_format, converted_tensors):
    p = torch.randn(shape, device=device).contiguous(
        memory_format=torch.contiguous_format if converted_tensors == "grad" else memory_format
    )
    assert_matches_torch(
        [p], lambda grad: grad if converted_tensors == "param" else grad.contiguous(memory_format=memory_format)
    )


def test_parameter_and_moment_with_the_negative_bit(device):
    assert_matches_torch([torch._neg_view(torch.randn(9, device=device))])
    fused, plain = (train(fo.FusedAdamW(make_params([9], device)), 1) for _ in range(2))
    (state,) = fused.state.values()
    state["exp_avg"] = torch._neg_view(-state["exp_avg"])
    assert_identical(get_params(train(fused, [1])), get_params(train(plain, [1])))


def test_expanded_and_negative_bit_tensors(device):
    z = torch.randn(2, 9, dtype=torch.complex64, device=device)
    assert_matches_torch([z[0].conj().imag, z[1, 0].conj().imag], lambda grad: torch._neg_view(-grad))
    p = torch.zeros(3, 4, device=device)
    p.grad = torch.ones((), device=device).expand(3, 4)
    fo.FusedSGD([p], lr=0.5).step()
    assert p.eq(-0.5).all()


@pytest.mark.parametrize("sizes", [[5, 0], [0, 5], [0], [(), (0, 3), (1, 1)]], ids=str)
def test_empty_and_scalar_tensors(device, sizes):
    assert_matches_torch(make_params(sizes, device))


def test_an_empty_tensor_at_every_position():
    for position in range(200):
        params = [torch.ones(0 if index == position else 3) for index in range(200)]
        for p in params:
            p.grad = torch.ones_like(p)
        fo.FusedSGD(params, lr=0.5).step()
        assert torch.cat(params).eq(0.5).all()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_every_length(every_backend, dtype, momentum):
    params = [
        torch.ones(length, dtype=dtype, device=every_backend) for length in (*range(1, 131), 255, 256, 257, 8191, 8193)
    ]
    optimizer = fo.FusedSGD(params, lr=0.5, momentum=momentum)
    for expected in (0.5, -momentum / 2):
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer.step()
        assert torch.cat(params).eq(expected).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.compute_sanitizer
def test_misaligned_views(every_backend, dtype):
    (initial,) = make_params([1025], every_backend, dtype)
    options = {"state_format": "int8", "min_quantized_size": 0}
    aligned = train(fo.FusedAdamW(clone_params([initial]), **options), 2)
    for offset in range(1, 8):
        buffers = torch.full((2, 1040), 7.0, dtype=dtype, device=every_backend)
        p = buffers[0, offset : offset + 1025].copy_(initial.detach())
        optimizer = fo.FusedAdamW([p], **options)
        for step in range(2):
            set_grads([p], step)
            p.grad = buffers[1, 8 - offset : 1033 - offset].copy_(p.grad)
            optimizer.step()
        assert_identical(take_snapshot(optimizer), take_snapshot(aligned))
        assert buffers[0, :offset].eq(7).all() and buffers[0, offset + 1025 :].eq(7).all()


@pytest.mark.parametrize("dtypes", list(itertools.permutations(FLOAT_DTYPES)), ids=str)
def test_mixed_dtypes_in_one_group(device, dtypes):
    mixed_params = [p.detach().to(dtype) for p, dtype in zip(make_params([300] * 3, device), dtypes, strict=True)]
    separate_params = clone_params(mixed_params)
    optimizers = [fo.FusedAdamW(mixed_params, lr=0.01), *(fo.FusedAdamW([p], lr=0.01) for p in separate_params)]
    for step in range(3):
        set_grads(mixed_params, step)
        set_grads(separate_params, step)
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(mixed_params, separate_params)


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_memory_format_changes_between_steps(device, state_format):
    changed, unchanged = (
        fo.FusedAdamW(make_params([(16, 16, 5, 5)], device), lr=0.01, state_format=state_format) for _ in range(2)
    )
    (p,) = get_params(train(changed, 3))
    p.data = p.data.contiguous(memory_format=torch.channels_last)
    train(changed, range(3, 6))
    assert compute_relative_error([p], get_params(train(unchanged, 6))) <= (0 if state_format == "fp32" else 1e-3)
    assert all(t.stride() == p.stride() for t in changed.state[p].values() if t.shape == p.shape)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_results_do_not_depend_on_the_thread_count(name):
    results, original_thread_count = [], torch.get_num_threads()
    try:
        for thread_count in (1, 2, 5):
            torch.set_num_threads(thread_count)
            params = make_params([300_001, 77, (70, 1000)], dtype=torch.bfloat16)
            optimizer = train(
                OPTIMIZERS[name](params, state_format="int8", max_grad_norm=1.0, stochastic_rounding=True), 2
            )
            results.append([take_snapshot(optimizer), optimizer.grad_norm])
    finally:
        torch.set_num_threads(original_thread_count)
    assert_identical(results[1:], [results[0]] * 2)
