"""`compat.install` and `python -m fused_optim run`. Each case runs in a separate process."""

import importlib
import os
import pkgutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

from fused_optim import compat
from fused_optim.compat import bitsandbytes, transformer_engine
from fused_optim.compat.apex import optimizers
from mta import multi_tensor_applier, ops
from tests.support.extension_build import ROOT
from tests.support.process_launcher import run_in_process

pytestmark = pytest.mark.skipif(
    any(map(find_spec, ("apex", "transformer_engine"))), reason="needs a machine without apex and Transformer Engine"
)

# Each statement probes for a missing library, and must raise ModuleNotFoundError.
AVAILABILITY_PROBES = [
    "import apex",
    "import apex as library",
    "import apex; apex.amp",
    "import apex; apex.optimizers; later = lambda: apex.normalization",
    "import apex; apex.optimizers; from apex.parallel import SyncBatchNorm",
    "from apex import amp",
    "from apex import optimizers, amp",
    "import apex.normalization",
    "from apex.normalization import FusedRMSNorm",
    "import apex.contrib.layer_norm",
    "from apex.contrib import xentropy",
    "from apex.contrib.optimizers import DistributedFusedAdam",
    "importlib.import_module('apex')",
    "importlib.import_module('apex.amp')",
    "import transformer_engine",
    "import transformer_engine as te; te.pytorch.Linear",
    "import transformer_engine.pytorch as te",
    "from transformer_engine import pytorch",
    "from transformer_engine.pytorch import fp8_autocast",
    "from transformer_engine.pytorch.optimizers import multi_tensor_adam_fp8",
    "from transformer_engine.pytorch.tensor import QuantizedTensor",
]
# Each statement must bind `adam_class` to the adapter.
OPTIMIZER_IMPORTS = [
    "from apex.optimizers import FusedAdam as adam_class",
    "from apex.optimizers.fused_adam import FusedAdam as adam_class",
    "import apex.optimizers; adam_class = apex.optimizers.FusedAdam",
    "import apex.optimizers.fused_adam as module; adam_class = module.FusedAdam",
    "import apex; adam_class = apex.optimizers.fused_adam.FusedAdam",
    "import apex as library; adam_class = (lambda: library.optimizers.FusedAdam)()",
    "from apex import optimizers; adam_class = optimizers.FusedAdam",
    "adam_class = importlib.import_module('apex.optimizers').FusedAdam",
    "adam_class = pkgutil.resolve_name('apex.optimizers.FusedAdam')",
]


def execute_programs(*programs):
    variables = {"__name__": "client", "importlib": importlib, "pkgutil": pkgutil}
    for program in programs:
        exec(program, variables)
    return variables


def wrap_in_try(statement):
    return f"try:\n    {statement}\nexcept ModuleNotFoundError:\n    adam_class = None\nelse:\n    is_importable = True"


def _check_without_libraries():
    compat.install("apex")
    compat.install("apex")
    compat.install("transformer_engine")
    for statement in OPTIMIZER_IMPORTS:
        assert execute_programs(statement)["adam_class"] is optimizers.FusedAdam, statement
        assert execute_programs(wrap_in_try(statement))["adam_class"] is optimizers.FusedAdam, statement
    for statement in AVAILABILITY_PROBES:  # These come second: an import in one module must not affect the next.
        assert "is_importable" not in execute_programs(wrap_in_try(statement)), statement
    assert not find_spec("apex") and not find_spec("transformer_engine")
    assert (
        execute_programs("import apex", "adam_class = apex.optimizers.FusedAdam")["adam_class"] is optimizers.FusedAdam
    )
    with pytest.raises(ModuleNotFoundError):  # The handler may be in the importing module.
        execute_programs("import apex\ndef later(): apex.amp")

    namespace = execute_programs(
        "import amp_C, apex.optimizers.fused_lamb, apex.optimizers.fused_mixed_precision_lamb",
        "from apex.contrib import clip_grad\nfrom apex.contrib.clip_grad import clip_grad_norm_",
        "from apex.multi_tensor_apply import multi_tensor_applier",
        "from apex.multi_tensor_apply.multi_tensor_apply import MultiTensorApply",
        "from transformer_engine.pytorch.optimizers import FusedAdam",
        "import transformer_engine.pytorch.optimizers.fused_adam as module",
    )
    assert namespace["amp_C"].multi_tensor_lamb is ops.multi_tensor_lamb
    assert namespace["multi_tensor_applier"] is multi_tensor_applier
    assert namespace["FusedAdam"] is namespace["module"].FusedAdam is transformer_engine.FusedAdam


def test_only_the_optimizers_of_a_missing_library_are_importable():
    run_in_process(_check_without_libraries)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(text))


# The same layout as the real packages, which need a GPU to build.
FAKE_PACKAGE_FILES = {
    "amp_C.py": "multi_tensor_scale = 'original'",
    "apex/__init__.py": "from . import optimizers, normalization",
    "apex/normalization.py": "FusedLayerNorm = 'original'",
    "apex/optimizers/__init__.py": "from .fused_adam import FusedAdam",
    "apex/optimizers/fused_adam.py": "from apex.multi_tensor_apply import multi_tensor_applier\nFusedAdam = 'original'",
    "apex/multi_tensor_apply/__init__.py": "multi_tensor_applier = 'original'",
    "apex/contrib/__init__.py": "",
    "apex/contrib/xentropy.py": "import amp_C\nloss = 'original'",
    "transformer_engine/__init__.py": "from . import pytorch",
    "transformer_engine/pytorch/__init__.py": "from . import optimizers\nLinear = 'original'",
    "transformer_engine/pytorch/optimizers/__init__.py": "FusedAdam = multi_tensor_adam_fp8 = 'original'",
}


def _check_with_libraries(directory):
    sys.path.insert(0, directory)
    compat.install("apex")
    compat.install("transformer_engine")
    namespace = execute_programs("import apex, apex.contrib.xentropy, transformer_engine.pytorch as te")
    apex, te = namespace["apex"], namespace["te"]
    assert apex.optimizers.FusedAdam is apex.optimizers.fused_adam.FusedAdam is optimizers.FusedAdam
    assert apex.multi_tensor_apply.multi_tensor_applier is multi_tensor_applier
    assert apex.contrib.xentropy.amp_C.multi_tensor_scale is ops.multi_tensor_scale
    assert te.optimizers.FusedAdam is transformer_engine.FusedAdam
    originals = (
        apex.normalization.FusedLayerNorm,
        apex.contrib.xentropy.loss,
        te.Linear,
        te.optimizers.multi_tensor_adam_fp8,
    )
    assert set(originals) == {"original"}


def _check_install_after_import(directory):
    sys.path.insert(0, directory)
    apex = importlib.import_module("apex")
    with pytest.raises(RuntimeError, match="already imported"):
        compat.install("apex")
    assert apex.optimizers.FusedAdam == "original" and "amp_C" not in sys.modules


@pytest.mark.parametrize("case", [_check_with_libraries, _check_install_after_import])
def test_only_the_optimizers_of_an_installed_library_are_replaced(tmp_path, case):
    write_files(tmp_path, FAKE_PACKAGE_FILES)
    run_in_process(case, str(tmp_path))


def _check_without_bitsandbytes(directory):
    sys.path.insert(0, directory)  # An empty package shadows any installed bitsandbytes.
    compat.install("bitsandbytes")
    namespace = execute_programs(
        "import bitsandbytes as bnb; adamw_class = bnb.optim.AdamW8bit", "from bitsandbytes.optim.lion import Lion"
    )
    assert namespace["adamw_class"] is bitsandbytes.optim.AdamW8bit and namespace["Lion"] is bitsandbytes.optim.Lion
    assert "is_importable" not in execute_programs(wrap_in_try("from bitsandbytes.nn import Linear4bit"))


def test_bitsandbytes_optimizers_import_without_bitsandbytes(tmp_path):
    write_files(tmp_path, {"bitsandbytes/__init__.py": ""})
    run_in_process(_check_without_bitsandbytes, str(tmp_path))


def test_unknown_libraries_are_rejected():
    with pytest.raises(ValueError, match="not 'deepspeed'"):
        compat.install("deepspeed")


PROJECT_FILES = {
    "project/sibling_module.py": "",
    "project/train.py": """
        import multiprocessing, os, sys
        import sibling_module
        from apex.optimizers import FusedAdam

        def print_report(process_name):
            os.write(1, f"{process_name} {os.environ.get('RANK')} {FusedAdam.__module__} {sys.argv[1:]}\\n".encode())

        if __name__ == "__main__":
            print_report("main")
            if "--spawn" in sys.argv:
                child = multiprocessing.get_context("spawn").Process(target=print_report, args=("child",))
                child.start()
                child.join()
                sys.exit(7)
    """,
}
ADAPTER_MODULE = optimizers.__name__


def run_python(directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True)


def test_run_a_script_that_spawns_a_process(tmp_path):
    write_files(tmp_path, PROJECT_FILES)
    arguments = ["--spawn", "-m", "--only", "--", "-h"]
    result = run_python(tmp_path, "-m", "fused_optim", "--local_rank=0", "run", "project/train.py", *arguments)
    expected = [
        f"{process_name} None {ADAPTER_MODULE} {['--local_rank=0', *arguments]}" for process_name in ("main", "child")
    ]
    assert (result.returncode, result.stdout.splitlines()) == (7, expected), result.stderr


def test_run_a_module_under_torchrun(tmp_path):
    write_files(tmp_path, PROJECT_FILES)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = run_python(
        tmp_path / "project", *torchrun, "-m", "fused_optim", "run", "--only", "apex", "-m", "train", "-x"
    )
    expected = [f"main {rank} {ADAPTER_MODULE} ['-x']" for rank in range(2)]
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, expected), result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a script"), (["none.py"], "no file 'none.py'"), (["--only", "torch", "a.py"], "invalid choice")],
)
def test_run_rejects_an_invalid_command_line(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["fused_optim", "run", *arguments])
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module("fused_optim.__main__").main()
    assert message in capsys.readouterr().err
