"""Times whole training iterations of a Llama-shaped model, with our optimizers and with the installed peers."""

import argparse
import contextlib
import json
import re
import sys
import traceback
from pathlib import Path

import torch
from tqdm import tqdm

from perf.environment import describe_environment, format_environment
from perf.measure import summarize_error
from perf.training.configurations import CONFIGURATIONS, OFFLOADING_NAMES, OUR_PACKAGE
from perf.training.measure import measure_training
from perf.training.models import WORKLOADS
from perf.training.report import TrainingResults, describe_workload, format_training_table


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m perf.training", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects rows by name")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", choices=WORKLOADS, help="by default 1b on a GPU, and small on a CPU")
    parser.add_argument("--json", type=Path, help="also write the results to this file, after each row")
    args = parser.parse_args(argv)
    args.model = args.model or ("small" if args.device == "cpu" else "1b")
    available_names = [name for name in CONFIGURATIONS if args.device != "cpu" or name not in OFFLOADING_NAMES]
    args.names = [name for name in available_names if re.search(args.pattern, name)]
    if not args.names:
        parser.error(f"pattern {args.pattern!r} matches no row on {args.device}: {'; '.join(available_names)}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    workload = WORKLOADS[args.model]
    results = TrainingResults(
        environment=describe_environment(args.device),
        batch_size=workload.batch_size,
        sequence_length=workload.sequence_length,
        rows=[],
        notes=[],
    )

    def save_results() -> None:
        results["environment"] = describe_environment(args.device)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))

    save_results()  # An unwritable path fails before any row runs.
    failed_names = []
    try:
        for name in tqdm(args.names, unit="row", disable=None):
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    results["rows"].append(measure_training(name, CONFIGURATIONS[name], workload, args.device))
            except Exception as error:  # A peer may be missing, or may not support this device.
                results["notes"].append(f'"{name}" has no result: {summarize_error(error)}')
                if CONFIGURATIONS[name].package == OUR_PACKAGE:
                    traceback.print_exc()
                    failed_names.append(name)
            save_results()
    finally:
        print(format_environment(results["environment"]))
        if results["rows"]:
            print(describe_workload(results))
        print("", format_training_table(results["rows"]), "", *results["notes"], sep="\n", flush=True)
    if failed_names:
        sys.exit(f"These rows failed: {'; '.join(failed_names)}")


if __name__ == "__main__":
    main()
