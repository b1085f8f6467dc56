"""Sums and maxima along rows and columns, at the shapes where CUDA switches between its kernels."""

import pytest
import torch

import mta

# Partial patches in both directions, a 3-D tensor, a long column, and shapes that are too small or odd for patches.
SHAPES = [(130, 264), (2, 33, 128), (257, 520), (9000, 8), (31, 256), (40, 132), (64, 120)]


def normalize(x):
    """The second round of reductions reads the results of the first."""
    centered = x - x.mean(-1, keepdim=True) - x.mean(-2, keepdim=True)
    row_maxima, column_maxima = centered.amax(-1, keepdim=True), centered.amax(-2, keepdim=True)
    spread = centered.square().mean((-2, -1), keepdim=True) + row_maxima.mean(-2, keepdim=True)
    return centered * spread + row_maxima - column_maxima


@mta.kernel
def normalize_into(x, output):
    output.copy_(normalize(x))


@mta.kernel
def add_row_and_column_sums(x, output):
    output.copy_(x.sum(-1, keepdim=True) + x.sum(-2, keepdim=True))


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 0), (torch.float32, 1), (torch.bfloat16, 0)], ids=str)
@pytest.mark.compute_sanitizer
def test_results_match_fp64(dtype, offset, device):
    sizes = [torch.Size(shape) for shape in SHAPES]
    inputs = [torch.randn(offset + size.numel()).to(device, dtype)[offset:].view(size) for size in sizes]
    outputs = [torch.empty(size, device=device) for size in sizes]
    mta.multi_tensor_applier(normalize_into, None, [inputs, outputs])
    for x, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(output.cpu().double(), normalize(x.cpu().double()), rtol=1e-5, atol=1e-5)


def test_nan_in_the_last_element_reaches_only_its_row_and_column(device):
    x = torch.randn(130, 264)
    x[-1, -1] = torch.nan
    output = torch.empty(x.shape, device=device)
    mta.multi_tensor_applier(add_row_and_column_sums, None, [[x.to(device)], [output]])
    assert torch.equal(output.isnan().cpu(), (x.sum(-1, keepdim=True) + x.sum(-2, keepdim=True)).isnan())


def test_more_matrices_than_one_launch_holds(cuda_device):
    inputs = [torch.full((32, 128), float(index), device="cuda") for index in range(320)]
    mta.multi_tensor_applier(add_row_and_column_sums, None, [inputs, inputs])
    assert torch.equal(torch.stack(inputs).cpu(), 160 * torch.arange(320.0).view(-1, 1, 1).expand(-1, 32, 128))
