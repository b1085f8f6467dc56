"""A call that runs out of memory changes nothing and can be retried. The test sets RLIMIT_AS in a child process."""

import contextlib
import copy
import itertools
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.training import get_params, make_params, set_grads, take_snapshot, train

SHAPES = [(256, 1024), (1024, 256), (256, 1024)]
FACTORIES = {
    "int4 with an EMA": lambda params: fo.FusedAdamW(params, state_format="int4", ema_decay=0.9, max_grad_norm=1.0),
    "Muon": lambda params: fo.FusedMuon(params, state_format="int8", ns_dtype="fp32", ns_steps=2),
    "Adafactor": fo.FusedAdafactor,
    "Prodigy": lambda params: fo.FusedProdigy(params, state_format="int8"),
}


def prepare_first_step(optimizer):
    set_grads(get_params(optimizer), 0)
    return optimizer.step


def prepare_later_step(optimizer):
    return prepare_first_step(train(optimizer, 2))


def prepare_step_with_conversion(optimizer):
    train(optimizer, 2).param_groups[0]["state_format"] = "fp32"
    return prepare_first_step(optimizer)


def prepare_step_after_loading(optimizer):
    """The state shares the checkpoint's memory until it is written."""
    saved = copy.deepcopy(train(optimizer, 1).state_dict())
    train(optimizer, 2).load_state_dict(saved)
    return lambda saved=saved: optimizer.step()


def prepare_load_with_conversion(optimizer):
    (group,) = optimizer.param_groups
    state_format, group["state_format"] = group["state_format"], "fp32"
    saved = copy.deepcopy(train(optimizer, 1).state_dict())
    group["state_format"] = saved["param_groups"][0]["state_format"] = state_format
    train(optimizer, 2)
    return lambda: optimizer.load_state_dict(saved)


@contextlib.contextmanager
def limit_additional_memory(byte_count):
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)


def count_failures_until_success(factory, prepare):
    expected, optimizer = (factory(make_params(SHAPES, dtype=torch.bfloat16)) for _ in range(2))
    prepare(expected)()  # This also compiles the kernels.
    call = prepare(optimizer)
    weights = [param.clone() for param in get_params(optimizer)]
    for failures in itertools.count():
        try:
            with limit_additional_memory((1 + failures) * 2**18):
                call()
        except (MemoryError, RuntimeError) as error:
            assert isinstance(error, MemoryError) or "allocate" in str(error), error
            assert_identical(get_params(optimizer), weights)
        else:
            assert_identical(take_snapshot(optimizer), take_snapshot(expected))
            return failures


def main():
    for prepare in (
        prepare_first_step,
        prepare_later_step,
        prepare_step_with_conversion,
        prepare_step_after_loading,
        prepare_load_with_conversion,
    ):
        failures = {name: count_failures_until_success(factory, prepare) for name, factory in FACTORIES.items()}
        assert any(failures.values()), prepare


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_call_that_ran_out_of_memory_can_be_repeated():
    # glibc would cache freed memory, and libgomp exits if it cannot start a thread.
    variables = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    program = f"from {__name__} import main; main()"
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, cwd=Path(__file__).parents[3], check=True
    )
