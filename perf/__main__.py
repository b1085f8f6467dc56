"""Times our kernels and optimizers against every peer that is installed."""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import json
import random
import re
import sys
import time
import traceback
from pathlib import Path

import torch
from tqdm import tqdm

from perf import optimizer_jobs, report
from perf.ema_jobs import create_ema_jobs
from perf.environment import describe_environment, format_environment
from perf.inputs import INPUTS
from perf.job import Job
from perf.low_rank_jobs import create_low_rank_jobs
from perf.measure import Notes, measure_job, summarize_error
from perf.muon_jobs import create_muon_jobs
from perf.op_jobs import create_op_jobs
from perf.overhead_jobs import create_overhead_jobs
from perf.paged_jobs import create_paged_jobs
from perf.reference_jobs import create_reference_jobs
from perf.rule_jobs import create_rule_jobs
from perf.soap_jobs import create_soap_jobs

TUNING_ROWS = "^((bf16 master )?AdamW( int8)?|Lion int8|op l2norm bf16|op scale to bf16):"


def create_all_jobs() -> list[Job]:
    return [
        *optimizer_jobs.create_fp32_jobs(),
        *optimizer_jobs.create_mixed_precision_jobs(),
        *optimizer_jobs.create_quantized_jobs(),
        *optimizer_jobs.create_option_jobs(),
        *create_ema_jobs(),
        *create_paged_jobs(),
        *optimizer_jobs.create_adapter_jobs(),
        *create_reference_jobs(),
        *create_muon_jobs(),
        *create_soap_jobs(),
        *create_low_rank_jobs(),
        *create_rule_jobs(),
        *create_op_jobs(),
        *create_overhead_jobs(),
    ]


def select_rows(args: argparse.Namespace) -> dict[str, tuple[Job, str]]:
    """Ordered like the filters, so that a deadline drops the rows of the last filters."""
    rows: dict[str, tuple[Job, str]] = {}
    for pattern, job in itertools.product(args.filters or [""], create_all_jobs()):
        for name in args.inputs or job.inputs:
            label, case = f"{job.name}: {name}", INPUTS[name]
            can_run = job.is_applicable(case, args.device) and not (case.needs_gpu and args.device == "cpu")
            if can_run and re.search(pattern, label):
                rows.setdefault(label, (job, name))
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    parser.add_argument("filters", nargs="*", help='regular expressions on "job: input", such as "^AdamW: gpt2"')
    parser.add_argument("--list", action="store_true", help="only list the rows")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, help="overrides each job's default inputs")
    parser.add_argument("--peers", default="", help="a regular expression that selects peers by name")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=1.5, help="the time budget of each row")
    parser.add_argument("--deadline", type=float, default=float("inf"), help="start no row after this many seconds")
    parser.add_argument("--tune", action="store_true", help="compare launch settings on a GPU instead of peers")
    parser.add_argument("--by-gap", action="store_true", help="sort the rows, worst first")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--chart", type=Path, help="also plot the rows to this image")
    args = parser.parse_args()
    if args.tune:
        if args.device == "cpu":
            parser.error("--tune needs a GPU")
        args.filters = args.filters or [TUNING_ROWS]
        args.inputs = args.inputs or ["gpt2"]
    return args


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    random.seed(0)
    selected_rows = select_rows(args)
    if not selected_rows:
        sys.exit(f"No row matches {args.filters}; --list prints all rows.")
    if args.list:
        print("\n".join(selected_rows))
        return

    if args.device != "cpu" and torch.device(args.device).index is not None:
        torch.cuda.set_device(args.device)  # Events and waits belong to the current device.
    gc.freeze()  # The garbage collections between candidates then skip the imported modules.
    if args.tune:
        from perf.tuning import run_tuning  # It needs cuda-bindings.

        print(f"{format_environment(describe_environment(args.device))}\n")
        return run_tuning(selected_rows, args.device, args.seconds)
    rows: list[report.Row] = []
    notes: Notes = {}
    errors: list[str] = []
    try:
        for label, (job, name) in (progress := tqdm(selected_rows.items(), unit="row", disable=None)):
            progress.set_description(label)
            if time.monotonic() - start > args.deadline:
                notes.setdefault("The deadline passed before these rows", []).append(label)
                continue
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    rows.append(measure_job(job, name, args.device, args.peers, args.seconds, notes))
            except Exception as error:  # The remaining rows still run.
                traceback.print_exc()
                errors.append(f"Error in {label}: {summarize_error(error)}")
    finally:  # Ctrl-C keeps the rows so far.
        write_results(rows, notes, args)
    if errors:
        sys.exit("\n".join(errors))


def write_results(rows: list[report.Row], notes: Notes, args: argparse.Namespace) -> None:
    environment = describe_environment(args.device)
    if args.by_gap:
        rows.sort(key=lambda row: row.worst_ratio)
    table = report.format_results(rows, on_gpu=args.device != "cpu")
    print(f"{format_environment(environment)}\n\n{table}\n", flush=True)
    for note, (first, *others) in notes.items():
        print(f"{note} ({first}{f', and {len(others)} more' if others else ''})", flush=True)
    if args.json:
        results = {"environment": environment, "notes": notes, "rows": list(map(dataclasses.asdict, rows))}
        args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        report.save_chart(rows, args.chart, f"{environment['device_name']}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
