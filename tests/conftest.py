from tests.support import cuda_devices  # isort: skip  (It must be imported before torch.)

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import mta
from tests import cuda_emulator
from tests.support.optimizers import EMULATED_NAMES, NAMES_WITHOUT_SHAPED_STATE, OPTIMIZERS

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The other workers use the remaining cores.
    os.environ["OMP_NUM_THREADS"] = "1"  # The same for child processes.


def _get_optimizer_names(item):
    """Returns the keys of the OPTIMIZERS entries with which the test `item` is parametrized, by key or by value."""
    params = item.callspec.params
    marks = item.iter_markers("parametrize")
    names = {params[x.args[0]] for x in marks if x.args[1] is OPTIMIZERS or x.args[1] is NAMES_WITHOUT_SHAPED_STATE}
    return names | {name for name, factory in OPTIMIZERS.items() if any(factory is value for value in params.values())}


def _select_backend(request):
    """Yields the device for `request.param`, which is "cuda", "cpu" or the name of an instruction set."""
    if request.param == "cuda":
        if cuda_emulator.is_running() and _get_optimizer_names(request.node).difference(EMULATED_NAMES):
            pytest.skip("the optimizer is not in EMULATED_NAMES")
        with cuda_devices.make_visible():
            yield "cuda"
        return
    if request.param in mta.instruction_sets():
        mta.set_instruction_set(request.param)
    yield "cpu"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """The CPU with its fastest instruction set, and a real or emulated GPU."""
    yield from _select_backend(request)


@pytest.fixture(params=[*mta.instruction_sets(), "cuda"])
def every_backend(request):
    """As `device`, with each instruction set of the CPU."""
    yield from _select_backend(request)


@pytest.fixture(params=["cuda"])
def cuda_device(request):
    yield from _select_backend(request)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _restore_instruction_set():
    default_instruction_set = mta.instruction_set()
    yield
    mta.set_instruction_set(default_instruction_set)


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


def pytest_collection_modifyitems(items):
    """The longest test runs first, so that it does not keep one worker busy after the others have finished."""
    items.sort(key=lambda item: item.path.name != "test_sanitizers.py")


def pytest_addoption(parser):
    parser.addoption("--whole-gpu", action="store_true", help="also run the test that fills the GPU's memory")
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that are too slow for CI")
