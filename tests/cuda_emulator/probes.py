"""Instrumentation and fault injection for tests that run on the emulator."""

import contextlib
import ctypes
from types import SimpleNamespace

from tests import cuda_emulator


def _get_variable(name):
    return ctypes.c_long.in_dll(cuda_emulator.library, f"emulator_{name}")


@contextlib.contextmanager
def _override_variable(name, value):
    variable = _get_variable(name)
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


@contextlib.contextmanager
def count_calls():
    """Yields a namespace that gets the counts of accepted `launches` and of host `waits` when the block exits."""
    counts, before = SimpleNamespace(), {name: _get_variable(name).value for name in ("launches", "waits")}
    try:
        yield counts
    finally:
        vars(counts).update({name: _get_variable(name).value - count for name, count in before.items()})


@contextlib.contextmanager
def record_stores():
    """Yields a list that gets (thread index, address, byte count) for each vector store, in execution order."""
    stores = []
    signature = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_void_p, ctypes.c_int)
    callback = signature(lambda *store: stores.append(store))
    with _override_variable("store_callback", ctypes.cast(callback, ctypes.c_void_p).value):
        yield stores


def fail_launch(launch_number):
    """In this block, launch number `launch_number` (from 1) fails with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES."""
    return _override_variable("launches_until_failure", launch_number)


def set_driver_version(version):
    """In this block the driver reports `version`, such as 12000, and enforces its kernel parameter size limit."""
    return _override_variable("driver_version", version)


def get_last_launch():
    """Returns the last launch's `device` ordinal, `stream` handle, count of `blocks` and `table` bytes."""
    table = ctypes.string_at(ctypes.addressof(_get_variable("last_table")), _get_variable("last_table_bytes").value)
    fields = {name: _get_variable(f"last_{name}").value for name in ("device", "stream", "blocks")}
    return SimpleNamespace(table=table, **fields)


def get_context_depth():
    """Returns the depth of this thread's context stack."""
    return cuda_emulator.library.emulator_get_context_depth()
