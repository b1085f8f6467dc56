"""The manual's snippets and the examples run."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import fused_optim
from fused_optim.options.registry import GROUP_DEFAULTS, OPTIMIZER_DEFAULTS
from mta.tracing.elementwise import ELEMENTWISE
from mta.tracing.reductions import REDUCTION_FUNCTIONS
from tests.support.extension_build import ROOT
from tests.support.process_launcher import run_on_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **{"cwd": ROOT} | options)


def test_snippets_run():
    # The trainer snippets need other packages, and run in tests/ecosystem. The next test runs the distributed ones.
    pages = [page for page in PAGES if page.name not in ("trainers.md", "distributed.md")]
    programs = [each for page in pages for each in extract_snippets(page, "python")]
    assert len(programs) >= 6
    run_python("-c", "import sys\nfor program in sys.argv[1:]: exec(program, {})", *programs)


def _run_and_get_weight_and_moment(programs):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    torch.manual_seed(1 + dist.get_rank())
    names = {"model": model, "device": torch.device("cpu"), "batches": torch.randn(3, 8, 64)}
    results = []
    for program in programs:
        exec(program, names)
        pair = model[0].weight, names["optimizer"].moments(model[0].weight)["exp_avg"]
        results.append([(each.full_tensor() if hasattr(each, "full_tensor") else each).detach() for each in pair])
    return results


def _run_distributed_snippets(directory):
    os.chdir(directory)
    ddp, *sharded = extract_snippets(ROOT / "docs" / "distributed.md", "python")
    return _run_and_get_weight_and_moment([ddp]) + _run_and_get_weight_and_moment(sharded)


def test_distributed_snippets_agree_across_ranks(tmp_path):
    first, second = run_on_ranks(2, _run_distributed_snippets, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    ddp, fsdp2, resumed, converted = first
    assert ddp[1].any() and fsdp2[1].any()
    torch.testing.assert_close(resumed, fsdp2, rtol=0, atol=0)
    assert torch.equal(converted[1], fsdp2[1].bfloat16().float())


def _extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _extract_anchors(target), f"{path}#{anchor}"


def test_docs_list_every_public_name():
    words = set(re.findall(r"`(?:with )?(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert not {*fused_optim.__all__, *GROUP_DEFAULTS, *OPTIMIZER_DEFAULTS} - words
    words |= set(re.findall(r"`(?:self\.)?(\w+)", (ROOT / "docs" / "extending.md").read_text()))
    added_names = {name for name in dir(fused_optim.FusedOptimizer) if not hasattr(torch.optim.Optimizer, name)}
    assert not {name for name in added_names if name[0] != "_"} - words - {"state_kinds", "decouples_weight_decay"}


def test_docs_list_every_traceable_function():
    words = set(re.findall(r"`(\w+)", (ROOT / "docs" / "custom-rules.md").read_text()))
    names = {*ELEMENTWISE, *REDUCTION_FUNCTIONS} - {"linalg_vector_norm"}
    assert not [name for name in names if name not in words and f"{name}_" not in words]


def test_paths_in_architecture_page_exist():
    paths = re.findall(r"`((?:mta|fused_optim|kernels)/[^`]*)`", (ROOT / "docs" / "architecture.md").read_text())
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], id="fp32"),
        # bf16 matmuls are very slow on a processor without bf16 instructions.
        pytest.param(
            ["--dtype", "bf16", "--state-format", "int8", "--max-grad-norm", "1"],
            id="bf16",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_training_example_lowers_the_loss(options):
    first, last = re.search(
        r"loss: (\S+) at the start, (\S+) at", run_python("examples/train.py", "--steps", "25", *options)
    ).groups()
    assert float(last) < float(first) - 1


def test_self_check_passes():
    assert run_python("-m", "fused_optim").count(": ok") >= 2


@pytest.mark.parametrize(
    ("rows", "min_row_count"),
    [
        ("^(AdamW( int8)?|Muon|op l2norm):", 3),
        pytest.param("^(?!chore import|own rule, first step|compat DeepSpeedCPU)", 61, marks=pytest.mark.exhaustive),
    ],
    ids=["few", "all"],
)
def test_benchmarks_run_on_a_small_input(rows, min_row_count, tmp_path):
    peers = "^torch (fused|recipe)|^torch$|^ours"
    arguments = ["--inputs", "single", "--seconds", "0", "--peers", peers, "--chart", tmp_path / "chart.png"]
    table = run_python("-m", "perf", rows, *arguments)
    assert table.count("| single |") >= min_row_count
    assert "did not run" not in table
    assert "left out" not in table
    assert (tmp_path / "chart.png").stat().st_size > 0
