"""Checks an installed package. Run it as `python -I tests/project/installed.py`, to keep the checkout off sys.path."""

import os
import sysconfig
from pathlib import Path

# The extension is imported before torch here, and must still find torch's OpenMP.
import mta  # isort: skip
import torch

import fused_optim
from fused_optim.__main__ import main as run_self_check
from mta.backends.cuda.codegen import generate_source
from mta.backends.cuda.compiler import compile_kernel


class Signum(fused_optim.FusedOptimizer):
    state_kinds = {"exp_avg": "signed"}

    @staticmethod
    def rule(grad, param, state, *, lr=0.25, momentum=0.5):
        state.exp_avg.lerp_(grad, 1 - momentum)
        return torch.sign(state.exp_avg)


def check_location():
    for package in (mta, mta._C, fused_optim):
        assert Path(package.__file__).is_relative_to(sysconfig.get_path("platlib")), package


def check_custom_rule():
    weight, grad = torch.zeros(100_000), torch.randn(100_000)
    optimizer = Signum([weight])
    # The second gradient is too small to flip the sign of the momentum.
    for weight.grad in (grad, -0.25 * grad):
        optimizer.step()
    assert torch.equal(weight, -0.5 * grad.sign())


def check_shared_threads():
    torch.set_num_threads(3)
    weight = torch.ones(10**6)
    weight.grad = weight + weight  # This starts torch's threads.
    optimizer = Signum([weight])
    threads = set(os.listdir("/proc/self/task"))
    optimizer.step()
    assert set(os.listdir("/proc/self/task")) == threads
    libraries = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    openmp = [path for path in libraries if Path(path).name.startswith("libgomp")]
    assert len(openmp) == 1 and Path(openmp[0]).is_relative_to(Path(torch.__file__).parent.resolve()), openmp


def check_cuda_headers():
    """NVRTC needs no GPU. Every kernel includes the template and all formats, so any one reads all the headers."""
    source = generate_source(None, "MTA_KERNEL(32760, reduce_partials<4, 4, EmptyScalarBody>)", unscales_gradient=False)
    assert compile_kernel(source, False, 90, 1).startswith(b"\x7fELF")


if __name__ == "__main__":
    os.environ["PATH"] = ""  # No compiler can be found.
    check_location()
    check_custom_rule()
    check_shared_threads()
    check_cuda_headers()
    assert run_self_check() == 0
