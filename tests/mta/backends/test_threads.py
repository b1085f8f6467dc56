"""Threads trace and compile concurrently. Each test has its own constants, so that no cache has its code."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_optim as fo
import mta
from tests.support.assertions import assert_close
from tests.support.training import get_params, make_params, train

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]

THREAD_COUNT = 4


@pytest.fixture(autouse=True)
def import_lazy_modules():
    """Otherwise each child would import what torch's optimizers and llvmlite load at their first use."""
    train(fo.FusedSGD(make_params([3])), 1)


def run_in_child(function, timeout=120):
    """A crash or a deadlock then fails only one test."""

    def run_function():
        torch.set_num_threads(torch.get_num_threads())  # After a fork, threads race to rebuild torch's own pool.
        function()

    child_process = multiprocessing.get_context("fork").Process(target=run_function)
    child_process.start()
    child_process.join(timeout)
    exit_code = child_process.exitcode
    child_process.kill()
    assert exit_code == 0


def run_concurrently(function):
    barrier, interval = threading.Barrier(THREAD_COUNT), sys.getswitchinterval()

    def wait_and_call(_):
        barrier.wait()
        return function()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            return list(pool.map(wait_and_call, range(THREAD_COUNT)))
    finally:
        sys.setswitchinterval(interval)


def compare_first_steps(device, momentum):
    class Momentum(fo.FusedOptimizer):
        state_kinds = {"exp_avg": "signed"}

        @staticmethod
        def rule(grad, param, state, *, lr=0.1):
            return state.exp_avg.mul_(momentum).add_(grad)

    expected = train(torch.optim.SGD(make_params([300]), lr=0.1, momentum=momentum), 2)
    for actual in run_concurrently(lambda: train(Momentum(make_params([300], device)), 2)):
        assert_close(get_params(actual), get_params(expected))


def test_threads_take_their_first_steps_on_the_cpu():
    run_in_child(lambda: [compare_first_steps("cpu", 0.8101 + index / 100) for index in range(6)])


def test_threads_take_their_first_steps_on_a_gpu(cuda_device):
    compare_first_steps("cuda", 0.7101)


def compare_first_kernel_calls(offset):
    @mta.kernel
    def add_offset(target, source, *, is_negated):
        target.copy_((-source if is_negated else source) + offset)

    def call_kernel():
        targets, sources = [torch.zeros(3) for _ in range(5)], [torch.ones(3)] * 5
        for _ in range(3):  # The third call reuses a cached plan.
            mta.multi_tensor_applier(add_offset, None, [targets, sources], True)
        return torch.cat(targets).unique().tolist()

    assert run_concurrently(call_kernel) == [[offset - 1]] * THREAD_COUNT


def test_threads_call_one_new_kernel():
    run_in_child(lambda: [compare_first_kernel_calls(8101 + index) for index in range(10)])


def fork_during_tracing():
    is_tracing, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)  # The last to be registered runs first.

    class SlowlyTraced(fo.FusedOptimizer):
        @staticmethod
        def rule(grad, param, state, *, lr=1.0):
            if threading.current_thread().name == "tracer":
                is_tracing.set()
                is_forking.wait()
            return grad * 0.6101

    def step_with_clipping(optimizer):
        assert train(optimizer, 1).grad_norm > 0

    optimizer = SlowlyTraced(make_params([3]), max_grad_norm=1.0)
    thread = threading.Thread(target=step_with_clipping, args=[optimizer], name="tracer")
    thread.start()
    is_tracing.wait()
    run_in_child(lambda: step_with_clipping(SlowlyTraced(make_params([3]), max_grad_norm=1.0)), timeout=30)
    thread.join()


def test_a_child_that_is_forked_while_a_thread_traces_can_compile():
    run_in_child(fork_during_tracing)
