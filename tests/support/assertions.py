"""Error measures and assertions for tensors and nested state."""

import contextlib

import torch


def flatten_tensors(tensors):
    tensors = [torch.view_as_real(t.detach()) if t.is_complex() else t.detach() for t in tensors]
    return torch.cat([t.cpu().double().reshape(-1) for t in tensors])


def compute_relative_error(actual, expected):
    """Returns the relative L2 error between two lists of tensors."""
    return float((flatten_tensors(actual) - flatten_tensors(expected)).norm() / flatten_tensors(expected).norm())


def compute_ulp_error(actual, exact):
    """Returns the maximum distance from `exact`, in ulps of `actual.dtype`."""
    info = torch.finfo(actual.dtype)
    spacing = torch.exp2(exact.cpu().abs().clamp_min(info.smallest_normal).log2().floor()) * info.eps
    return float(((actual.cpu().double() - exact.cpu()).abs() / spacing).max()) if exact.numel() else 0.0


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    torch.testing.assert_close(flatten_tensors(actual), flatten_tensors(expected), rtol=rtol, atol=atol)


def get_raw_bytes(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1)).view(torch.uint8)


def assert_identical(actual, expected):
    """Asserts bitwise equality, recursing into lists, dicts and objects."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(get_raw_bytes(actual), get_raw_bytes(expected))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_identical(actual_item, expected_item)
    elif hasattr(expected, "__dict__"):
        assert_identical(vars(actual), vars(expected))
    else:
        assert actual == expected


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
