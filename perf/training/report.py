"""The results of the training benchmark, as JSON data and as a table."""

from typing import TypedDict

from perf.environment import Environment
from perf.markdown import format_table


class TrainingRow(TypedDict):
    name: str
    master_weights: str
    clips: bool
    parameter_count: int
    tokens_per_second: float
    iteration_milliseconds: float
    step_milliseconds: float | None
    """What clipping, `step` and `zero_grad` add after backward. None if the update runs inside backward."""
    first_step_seconds: float | None
    peak_bytes: int
    first_loss: float
    last_loss: float


class TrainingResults(TypedDict):
    environment: Environment
    batch_size: int
    sequence_length: int
    rows: list[TrainingRow]
    notes: list[str]


def describe_workload(results: TrainingResults) -> str:
    return (
        f"A Llama-shaped model of {results['rows'][0]['parameter_count'] / 1e6:,.1f}M parameters, "
        f"with {results['batch_size']} x {results['sequence_length']:,} tokens per iteration."
    )


def format_training_table(rows: list[TrainingRow]) -> str:
    def format_cells(row: TrainingRow) -> dict[str, str]:
        step_milliseconds, first_step_seconds = row["step_milliseconds"], row["first_step_seconds"]
        return {
            "Configuration": row["name"],
            "Master weights": row["master_weights"],
            "Clips": "yes" if row["clips"] else "no",
            "Tokens/s": f"{row['tokens_per_second']:,.0f}",
            "Iteration, ms": f"{row['iteration_milliseconds']:,.1f}",
            "Optimizer, ms": "in backward" if step_milliseconds is None else f"{step_milliseconds:,.1f}",
            "First step, s": "" if first_step_seconds is None else f"{first_step_seconds:.2f}",
            "Peak memory, GiB": f"{row['peak_bytes'] / 2**30:#.3g}",
        }

    return format_table(list(map(format_cells, rows)), text_columns=("Configuration", "Master weights", "Clips"))
