"""Builds mta._C with ninja: the host code once, and the CPU kernels once per instruction set."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path(__file__).parent.resolve() / "kernels"

TARGETS = {"baseline": ""}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = "-mavx2 -mfma -mf16c"
    TARGETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c"

# No contraction: the code requests each fused multiply-add explicitly, so that results are reproducible.
# No psabi: on aarch64, GCC prints many notes on how its old releases passed small structs.
FLAGS = (
    "-std=c++17 -O2 -DNDEBUG -funswitch-loops -fPIC -fvisibility=hidden -fno-strict-aliasing "
    "-ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi"
)
# Apple's compiler has no OpenMP, so there the CPU kernels run on one thread.
PLATFORM_FLAGS, LINK_FLAGS = ("", "-undefined dynamic_lookup") if sys.platform == "darwin" else ("-fopenmp", "-fopenmp")


def escape_path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def generate_ninja_file(output: Path) -> str:
    includes = [KERNELS, pybind11.get_include(), sysconfig.get_path("include")]
    compiler = f"{os.environ.get('CXX', 'c++')} {FLAGS} {PLATFORM_FLAGS} {os.environ.get('CXXFLAGS', '')}"
    include_flags = shlex.join(f"-I{path}" for path in includes).replace("$", "$$")
    lines = [
        "rule compile",
        f"  command = {compiler} {include_flags} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {compiler} -shared $in {LINK_FLAGS} {os.environ.get('LDFLAGS', '')} -o $out",
        f"build module.o: compile {escape_path(KERNELS / 'host/module.cpp')}",
    ]
    for name, flags in TARGETS.items():
        lines += [
            f"build {name}.o: compile {escape_path(KERNELS / 'cpu/target.cpp')}",
            f"  flags = -DMTA_TARGET={name} {flags}",
        ]
    lines.append(f"build {escape_path(output)}: link module.o {' '.join(f'{name}.o' for name in TARGETS)}\n")
    return "\n".join(lines)


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build_directory = Path(self.build_temp)
        build_directory.mkdir(parents=True, exist_ok=True)
        output = Path(self.get_ext_fullpath(ext.name)).resolve()
        (build_directory / "build.ninja").write_text(generate_ninja_file(output))
        subprocess.run(["ninja", "-C", build_directory], check=True)

    def run(self) -> None:
        super().run()
        # NVRTC reads the headers at run time. They are installed with the extension, whose structs they must match.
        headers = Path(self.get_ext_fullpath("mta._C")).with_name("kernels")
        shutil.rmtree(headers, ignore_errors=True)
        shutil.copytree(KERNELS, headers, ignore=shutil.ignore_patterns("cpu", "host"))


setup(ext_modules=[Extension("mta._C", sources=[])], cmdclass={"build_ext": BuildWithNinja})
