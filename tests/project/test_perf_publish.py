"""Benchmark results become the documentation's GPU tables."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from perf import environment, gpu_tables
from perf.__main__ import create_all_jobs
from perf.publish import PAGES, publish_results
from perf.report import Row, Times
from perf.training.configurations import CONFIGURATIONS

ENVIRONMENT = {"commit": "abc1234", "device_type": "cuda", "device_name": "Test GPU", "versions": {"torch": "9.9"}}
STEP_ROWS = [
    Row("AdamW", "gpt2", Times(2, {"fast": 1.5, "slow": 4}), Times(1, {"fast": 1.2, "slow": 3}), 900, 1000),
    Row("AdamW", "lora", Times(2, {"fast": 12.3}), None, None, None),
    Row("paged int8 state", "gpt2", Times(7, {}), Times(6, {}), 80, 100),
]
TRAINING_ROW = {
    "name": "Ours, bf16", "master_weights": "fp32", "clips": True, "parameter_count": 10**9, "tokens_per_second": 4000,
    "iteration_milliseconds": 50, "step_milliseconds": 5, "first_step_seconds": 1.5, "peak_bytes": 3 * 2**30,
}  # fmt: skip


@pytest.fixture
def pages(tmp_path):
    return [Path(shutil.copy(page, tmp_path)) for page in PAGES]


def read_pages(pages):
    return [page.read_text() for page in pages]


def write_step_results(directory):
    results = {"environment": ENVIRONMENT, "rows": list(map(dataclasses.asdict, STEP_ROWS))}
    (directory / "perf.json").write_text(json.dumps(results))


def write_training_results(directory, rows=(TRAINING_ROW,), **overrides):
    results = {"environment": ENVIRONMENT | overrides, "rows": rows, "notes": ["A peer is missing."]}
    (directory / "training.json").write_text(json.dumps(results | {"batch_size": 2, "sequence_length": 100}))


def test_results_replace_the_tables_and_nothing_else(pages, tmp_path):
    def get_surrounding_text(text):
        return text.partition("<!-- begin")[0], text.rpartition("<!-- end")[2], text.count("\n#")

    before = read_pages(pages)
    write_step_results(tmp_path)
    write_training_results(tmp_path)
    publish_results(tmp_path, pages)
    readme, performance = after = read_pages(pages)
    assert "| AdamW, fp32 | fast, slow | 1.5x | 12x |  |\n\nMeasured on Test GPU, commit abc1234, torch 9.9." in readme
    assert "| AdamW, fp32 | fast, slow | 1.5x (1.2x) |  | 12x |  | 1.00 | 900 | 90% |" in performance
    assert "| int8 state | 6.00 | 80 | 80% |" in performance
    assert "A peer is missing." in performance
    for text in after:
        assert "| Ours, bf16 | fp32 | yes | 4,000 | 50.0 | 5.0 | 1.50 | 3.00 |" in text
        assert text.count("Measured on") == text.count("Measured on Test GPU")
    assert list(map(get_surrounding_text, after)) == list(map(get_surrounding_text, before))
    publish_results(tmp_path, pages)
    assert read_pages(pages) == after


def test_one_result_file_leaves_the_other_tables_unchanged(pages, tmp_path):
    before = read_pages(pages)
    write_training_results(tmp_path, commit=None)
    publish_results(tmp_path, pages, commit="def5678")
    for old, new in zip(before, read_pages(pages), strict=True):
        assert new.partition("<!-- begin gpu-training")[0] == old.partition("<!-- begin gpu-training")[0]
        assert "commit def5678" in new


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"device_type": "cpu"}, "expected 'cuda'"), ({"commit": None}, "--commit"), ({"rows": []}, "no rows")],
)
def test_invalid_results_change_no_page(pages, tmp_path, overrides, message):
    before = read_pages(pages)
    write_step_results(tmp_path)
    write_training_results(tmp_path, **overrides)
    with pytest.raises(ValueError, match=message):
        publish_results(tmp_path, pages)
    assert read_pages(pages) == before


def test_table_labels_refer_to_existing_rows():
    assert gpu_tables._STEP_JOBS.keys() <= {job.name for job in create_all_jobs()}
    assert set(gpu_tables._HEADLINE_TRAINING_ROWS) <= CONFIGURATIONS.keys()


def test_commit_falls_back_to_git_commit_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "__file__", str(tmp_path / "perf" / "environment.py"))
    monkeypatch.setenv("GIT_COMMIT", "abc1234")
    assert environment.get_commit() == "abc1234"
