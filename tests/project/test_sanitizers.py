"""Builds the extension and the CUDA emulator with ASan and UBSan, and runs other tests on them."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.extension_build import build_extension, copy_sources

FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def find_library(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, compute-sanitizer does this")
def test_ops_layouts_and_misuse_pass_under_sanitizers(tmp_path, pytestconfig):
    copy_sources(tmp_path)
    build_extension(tmp_path, f"{FLAGS} -O0")
    environment = {
        "LD_PRELOAD": f"{find_library('libasan.so')} {find_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "CUDA_EMULATOR_FLAGS": FLAGS,
        # Each CUDA tensor then has its own allocation, so ASan detects an overrun.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    }
    names = ("ops", "bad_input", "misuse", "quantized", "layouts", "random_programs")
    files = [path for name in names for path in tmp_path.glob(f"tests/**/test_{name}.py")]
    # These optimizers cover moments, per-tensor state, factored state, global state and the extern call.
    misuse = "test_op_misuse or (test_optimizer_misuse and (adamw or novograd or adafactor or prodigy or muon))"
    selection = f"(test_ops.py or test_bad_input.py or {misuse} or manual) and not cuda or misaligned"
    if pytestconfig.getoption("--exhaustive"):
        selection += " or test_ops.py or test_bad_input.py or manual or test_random_programs_on_the_cpu"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:xdist", *files, "-k", selection]
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True)
