"""Compiles the emulator's library and our CUDA kernels with the host compiler. The cache is build/cuda_emulator."""

import fcntl
import hashlib
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = PACKAGE_DIRECTORY.parents[1] / "build" / "cuda_emulator"
COMPILER_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"]
COMPILER_FLAGS += os.environ.get("CUDA_EMULATOR_FLAGS", "").split()

ENTRY_POINT_SOURCE = """
template <class Table> Table deduce_table_type(void (*)(Table));
using Table = decltype(deduce_table_type(multi_tensor_apply));
extern "C" void emulator_entry(const Table* table) { multi_tensor_apply(*table); }
extern "C" { unsigned emulator_parameter_bytes = sizeof(Table); }
"""


@cache
def _hash_headers(directory):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.h")))).hexdigest()


def build_shared_library(source, include_directories, flags):
    key = repr([platform.machine(), source, COMPILER_FLAGS, flags, *map(_hash_headers, include_directories)])
    path = CACHE_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        # Several test processes may build the same file concurrently.
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                includes, temporary_path = (
                    [f"-I{directory}" for directory in include_directories],
                    path.with_suffix(".part"),
                )
                command = ["c++", *COMPILER_FLAGS, *includes, "-xc++", "-", *flags, "-o", temporary_path]
                subprocess.run(command, input=source, text=True, check=True, env=os.environ | {"LD_PRELOAD": ""})
                temporary_path.replace(path)
    return path


def build_emulator_library():
    directory = PACKAGE_DIRECTORY / "library"
    return build_shared_library(
        (directory / "libcuda.cpp").read_text(), [directory], ["-O1", "-Wl,-soname,libcuda.so.1", "-ldl"]
    )


def compile_kernel_for_host(source, flushes_subnormals, architecture, resident_blocks):
    """Replaces `compile_kernel`. The emulator's driver takes the path of a shared library as the module image."""
    from mta.backends.cuda.compiler import HEADERS

    return os.fsencode(
        build_shared_library(source + ENTRY_POINT_SOURCE, [PACKAGE_DIRECTORY / "include", HEADERS], ["-Og"])
    )
