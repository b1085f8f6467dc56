"""The training benchmark reports only rows whose loss decreases. No test here depends on real time."""

import json
from unittest import mock

import pytest
import torch

from perf.training.__main__ import main
from perf.training.configurations import CONFIGURATIONS, OUR_PACKAGE, Configuration

pytest.importorskip("transformers")


@pytest.fixture
def results_path(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    return tmp_path / "training.json"


def run_benchmark(pattern, results_path):
    main([pattern, "--device", "cpu", "--model", "tiny", "--json", str(results_path)])
    return json.loads(results_path.read_text())


def create_no_op_optimizers(model, lr):
    return [torch.optim.SGD(model.parameters(), lr=0)]


def test_our_rows_and_torch_rows_have_the_same_initial_loss(results_path, capsys):
    results = run_benchmark("^(Our|torch )", results_path)
    rows, output = {row["name"]: row for row in results["rows"]}, capsys.readouterr().out
    assert results["notes"] == []
    assert len(rows) == 9
    assert all(f"| {name} |" in output for name in rows)
    ours, reference = rows["Ours, fp32 + autocast"], rows["torch AdamW, fp32 + autocast"]
    assert ours["first_loss"] == reference["first_loss"]
    assert ours["last_loss"] == pytest.approx(reference["last_loss"], rel=0.01)
    assert ours["tokens_per_second"] * ours["iteration_milliseconds"] / 1e3 == pytest.approx(16)


@pytest.mark.parametrize("name", [name for name, each in CONFIGURATIONS.items() if each.package == OUR_PACKAGE])
def test_the_clipping_and_master_columns_describe_our_optimizer(name):
    configuration = CONFIGURATIONS[name]
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(configuration.dtype)
    (optimizer,) = configuration.create_optimizers(model, 1e-3)
    model(torch.ones(8, dtype=configuration.dtype)).sum().backward()
    optimizer.step()
    has_fp32_weights = configuration.dtype == torch.float32 or "master_remainder" in optimizer.state[model[0].weight]
    assert has_fp32_weights == (configuration.master_weights == "fp32")
    assert (optimizer.max_grad_norm is not None) == configuration.clips


def test_a_peer_that_is_missing_or_does_not_train_gets_a_note(results_path, monkeypatch):
    monkeypatch.setitem(CONFIGURATIONS, "test idle", Configuration("torch.optim", create_no_op_optimizers, "none"))
    monkeypatch.setitem(CONFIGURATIONS, "test missing", Configuration("no_such_peer", create_no_op_optimizers, "none"))
    results = run_benchmark("^test", results_path)
    assert results["rows"] == []
    idle_note, missing_note = results["notes"]
    assert "the loss went from" in idle_note
    assert "No module named 'no_such_peer'" in missing_note


def test_a_row_of_ours_that_does_not_train_fails_the_run(results_path, monkeypatch):
    monkeypatch.setitem(CONFIGURATIONS, "test idle", Configuration(OUR_PACKAGE, create_no_op_optimizers, "none"))
    with pytest.raises(SystemExit, match="test idle"):
        run_benchmark("^test", results_path)


def test_an_interrupted_run_keeps_its_finished_rows(results_path, monkeypatch, capsys):
    interrupt = mock.Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setitem(CONFIGURATIONS, "test interrupt", Configuration("torch.optim", interrupt, "none"))
    with pytest.raises(KeyboardInterrupt):
        run_benchmark("^(Ours, bf16$|test)", results_path)
    assert [row["name"] for row in json.loads(results_path.read_text())["rows"]] == ["Ours, bf16"]
    assert "| Ours, bf16 |" in capsys.readouterr().out
