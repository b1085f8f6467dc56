"""The benchmarks reject wrong results and invalid device times. No test here depends on real time."""

import random
from functools import partial

import pytest
import torch

import fused_optim as fo
from perf import checks, op_formulas, op_jobs, peak_bandwidth, rule_jobs, timing
from perf.__main__ import create_all_jobs
from perf.checks import WrongResultError
from perf.formulas import ADAMW, expect_reference
from perf.inputs import Input
from perf.job import Job, create_step_setup
from perf.measure import measure_job
from perf.paged_jobs import PAGED_CASES
from perf.peak_bandwidth import Traffic
from perf.timing import Candidate
from tests import cuda_emulator
from tests.support.training import get_saved_state

SMALL = Input([(64,), (96, 128), (768,)])
MATRICES = Input([(96, 128), (64, 8)])
JOBS = {job.name: job for job in create_all_jobs()}
STEP_TOLERANCES = [
    "FP32_TOLERANCE",
    "TOLERANCE_16_BIT",
    "TOLERANCE_8_BIT",
    "TOLERANCE_4_BIT",
    "TORCHAO_4_BIT_TOLERANCE",
]


@pytest.fixture(autouse=True)
def _seed_and_disable_gc(monkeypatch):
    random.seed(0)
    monkeypatch.setattr("gc.collect", lambda *_: 0)


def test_every_job_passes_its_check(device):
    # These start a process, or a process group that would outlive the test.
    excluded_names = ("chore import", "own rule, first step", "DTensor AdamW")
    if device == "cuda" and cuda_emulator.is_running():
        excluded_names += ("SparseAdam",)  # The emulator cannot run the kernel of torch's `coalesce`.
    jobs, skipped_names = {name: job for name, job in JOBS.items() if name not in excluded_names}, set()
    for name, job in jobs.items():
        if cases := [case for case in (SMALL, MATRICES) if job.is_applicable(case, device)]:
            job.ours(cases[0], device)
        else:
            skipped_names.add(name)
    gpu_only_names = {f"paged {name}" for name in PAGED_CASES}
    cpu_only_names = {"compat DeepSpeedCPUAdam bf16", "compat DeepSpeedCPULion bf16"}
    assert skipped_names == (gpu_only_names if device == "cpu" else cpu_only_names)
    assert len(jobs) - len(skipped_names) > 60


@pytest.mark.parametrize("name", rule_jobs.IMPLEMENTATIONS)
def test_adopt_implementations_match_the_reference(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # Inductor would take a minute.
    create_step_setup(rule_jobs.IMPLEMENTATIONS[name], rule_jobs.EXPECTED)(SMALL, "cpu")


class NoOpOptimizer(torch.optim.SGD):
    def step(self):
        pass


@pytest.mark.parametrize("tolerance_name", STEP_TOLERANCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (NoOpOptimizer, ADAMW),
        (fo.FusedLion, ADAMW),
        (partial(fo.FusedAdamW, betas=(0.9, 0)), ADAMW),
        (partial(fo.FusedAdamW, betas=(0, 0.999)), ADAMW),
        (partial(fo.FusedLion, betas=(0, 0.99)), expect_reference("Lion")),
        (fo.FusedAdamW, ADAMW._replace(max_grad_norm=1.0)),
    ],
    ids=["no step", "wrong rule", "no second moment", "no first moment", "Lion without momentum", "no clipping"],
)
def test_wrong_step_fails_at_each_tolerance(factory, expected, dtype, tolerance_name):
    expected = expected._replace(tolerance=getattr(checks, tolerance_name))
    with pytest.raises(WrongResultError, match="is off by"):
        create_step_setup(factory, expected, dtype)(SMALL, "cpu")


@pytest.mark.parametrize("name", [name for name in JOBS if "unscale+clip" in name and "left scaled" not in name])
def test_gradients_left_scaled_fail_the_check(name, monkeypatch):
    monkeypatch.setattr("fused_optim.step.step.leave_gradients_unscaled", lambda batch, gate: None)
    with pytest.raises(WrongResultError, match="gradient"):
        JOBS[name].ours(SMALL, "cpu")


def test_fp32_tolerance_detects_missing_weight_decay():
    with pytest.raises(WrongResultError):
        create_step_setup(partial(fo.FusedAdamW, weight_decay=0), ADAMW)(SMALL, "cpu")


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith("op ")])
def test_no_op_kernel_fails_the_check(name, monkeypatch):
    monkeypatch.setattr(op_jobs, "multi_tensor_applier", lambda *arguments: torch.zeros(2))
    with pytest.raises(WrongResultError):
        JOBS[name].ours(SMALL, "cpu")


def test_nan_result_fails_the_check():
    write_nan = op_jobs.bind_torch(lambda _, x, out: torch._foreach_mul_(out, torch.nan))
    with pytest.raises(WrongResultError):
        op_jobs.create_op_setup(write_nan, "xx", op_formulas.COPY)(SMALL, "cpu")


def test_wrong_peer_is_omitted_and_our_wrong_result_raises():
    correct, wrong, notes = create_step_setup(fo.FusedAdamW, ADAMW), create_step_setup(NoOpOptimizer, ADAMW), {}
    row = measure_job(Job("job", correct, {"correct": correct, "no-op": wrong}), "single", "cpu", "", 0, notes)
    assert list(row.call.speedups) == ["correct"]
    assert [note.partition(" is off by")[0] for note in notes] == ["no-op is left out, because the update of tensor 0"]
    with pytest.raises(WrongResultError):
        measure_job(Job("job", wrong), "single", "cpu", "", 0, notes)


def test_job_is_not_applicable_if_its_option_has_no_effect():
    assert [JOBS["paged fp32 state"].is_applicable(SMALL, device) for device in ("cpu", "cuda")] == [False, True]
    assert [JOBS["AdamW int8"].is_applicable(case, "cpu") for case in (Input(9 * [(64,)]), SMALL)] == [False, True]


@pytest.mark.parametrize("name", PAGED_CASES)
def test_paged_rows_count_the_bytes_in_pinned_memory(name, cuda_device):
    case = PAGED_CASES[name]
    (param,) = Input([(64, 128)]).create_parameters("cuda", case.dtype)
    optimizer = fo.FusedAdamW([param], paged=True, **case.options)
    optimizer.step()
    state = get_saved_state(optimizer).values()
    pinned_bytes = sum(tensor.nbytes for tensor in state if torch.is_tensor(tensor) and tensor.is_pinned())
    assert JOBS[f"paged {name}"].traffic == Traffic(host_link=2 * pinned_bytes / param.numel())


def test_peak_bandwidth_of_a_paged_row_counts_both_directions_of_the_host_link(cuda_device, monkeypatch):
    monkeypatch.setattr(peak_bandwidth, "_HOST_LINK_PROBE_BYTES", 1000)
    monkeypatch.setattr(peak_bandwidth, "_create_host_link_probes", peak_bandwidth._create_host_link_probes.__wrapped__)
    traffic = JOBS["paged fp32 state"].traffic
    ((name, probe),) = peak_bandwidth.get_probe_candidates(traffic, "cuda").items()
    probe.run()
    assert peak_bandwidth.compute_peak_rate(traffic, {name: 0.5}, "cuda") == pytest.approx(4000)


class FakeGpu:
    """Simulates a host clock and a GPU queue. It replaces both torch.cuda and the time module."""

    def __init__(self):
        self.now = self.busy_until = 0.0

    def perf_counter(self):
        return self.now

    def launch(self, kernel_seconds, host_seconds=0.0):
        self.now += host_seconds
        self.busy_until = max(self.busy_until, self.now) + kernel_seconds

    def _sleep(self, cycles):
        self.launch(cycles / 1.5e9)

    def read_back(self):
        self.now = max(self.now, self.busy_until)

    synchronize = read_back

    def Event(gpu, enable_timing):
        class Event:
            def record(self):
                self.timestamp = max(gpu.busy_until, gpu.now)

            def query(self):
                return self.timestamp <= gpu.now

            def synchronize(self):
                gpu.now = max(gpu.now, self.timestamp)

            def elapsed_time(self, end):
                return 1e3 * (end.timestamp - self.timestamp)

        return Event()


def test_device_time_excludes_host_time_or_is_omitted(monkeypatch):
    gpu = FakeGpu()

    def create_ten_launches(host_seconds, after_each=lambda: None):
        return Candidate(lambda: [(gpu.launch(1e-4, host_seconds), after_each()) for _ in range(10)])

    candidates = {
        "quick host": create_ten_launches(1e-5),
        "slow host": create_ten_launches(5e-3),
        "synchronizes": create_ten_launches(1e-3, lambda: torch.cuda.synchronize()),
        "reads back": create_ten_launches(1e-3, gpu.read_back),
    }
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", gpu)
        patch.setattr(timing, "time", gpu)
        device_seconds, call_seconds = (
            timing.measure_device_seconds(candidates, 0),
            timing.measure_call_seconds(candidates, "cuda", 0),
        )
    assert device_seconds == pytest.approx({"quick host": 1e-3, "slow host": 1e-3, "synchronizes": 1e-3})
    assert list(call_seconds.values()) == pytest.approx([1.01e-3, 50.1e-3, 11e-3, 11e-3])
