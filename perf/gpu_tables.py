"""Builds the documentation's GPU tables from the results of `python -m perf` and `python -m perf.training`."""

from typing import Any

from perf.environment import Environment, format_environment
from perf.markdown import format_table
from perf.report import Row, parse_row
from perf.training.report import TrainingResults, describe_workload, format_training_table

# These map job names to labels. A job without a result is omitted.
_HEADLINE_JOBS = {
    "AdamW": "AdamW, fp32",
    "bf16 master clip AdamW": "bf16 with masters, clip, AdamW",
    "AdamW int8": "AdamW, int8 state",
}
_STEP_JOBS = _HEADLINE_JOBS | {
    "AdamW int8 beside fp32": "AdamW, int8 state",
    "AdamW int8 min_quantized_size=0 beside fp32": "AdamW, int8 state, `min_quantized_size=0`",
    "AdamW int4 beside fp32": "AdamW, int4 state",
    **{f"AdamW {name} state": f"AdamW, {name} state" for name in ("bf16", "fp16", "fp8_e4m3", "fp8_e5m2", "dynamic8")},
    "bf16 master AdamW int8": "bf16 with masters, AdamW, int8 state",
    "bf16 master clip AdamW int8": "bf16 with masters, clip, AdamW, int8 state",
    "fp32 unscale+clip AdamW": "Unscale, check, clip, AdamW",
    "compat bitsandbytes AdamW8bit": "`AdamW8bit` of the bitsandbytes adapter",
    "Lion int8": "Lion, int8 state",
    **{
        name: name
        for name in (
            "Lion", "AMSGrad", "SGD momentum", "Adagrad", "RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta", "AdEMAMix",
            "StableAdamW", "LAMB", "LARS", "NovoGrad", "Prodigy", "Adafactor",
        )
    },
    "schedule-free AdamW": "Schedule-free AdamW",
    "Muon": "Muon, on the hidden matrices",
    "clip_grad_norm_": "`clip_grad_norm_`",
    **{f"op {name}": f"`multi_tensor_{name}`" for name in ("scale", "adam", "l2norm")},
    "op l2norm bf16": "`multi_tensor_l2norm`, bf16",
}  # fmt: skip
_INPUT_COLUMNS = {"gpt2": "GPT-2", "gpt2_xl": "GPT-2 XL", "lora": "LoRA", "tiny": "Tiny"}
_HEADLINE_INPUT_COLUMNS = {"gpt2": "GPT-2 124M", "lora": "448 LoRA tensors", "gpt2_xl": "GPT-2 XL"}
_HEADLINE_TRAINING_ROWS = (
    "torch AdamW, fp32 + autocast",
    "Ours, fp32 + autocast",
    "Ours, bf16",
    "Ours, bf16, int8 state",
    "FlashOptim, bf16, 8-bit state",
    "bitsandbytes, bf16, 8-bit state",
    "torch AdamW, pure bf16",
    "Ours, pure bf16",
)
_TEXT_COLUMNS = ("Job", "Against", "Paged state")


def _format_ratio(speedups: dict[str, float]) -> str:
    ratio = min(speedups.values())
    return f"{ratio:.{1 if ratio < 9.95 else 0}f}x"


def _format_speedup(row: Row | None, shows_device_time: bool) -> str:
    if row is None or not row.call.speedups:
        return ""
    # Without the device time of every peer, the fastest one is unknown.
    if shows_device_time and row.device and row.device.speedups.keys() == row.call.speedups.keys():
        return f"{_format_ratio(row.call.speedups)} ({_format_ratio(row.device.speedups)})"
    return _format_ratio(row.call.speedups)


def _format_bandwidth_cells(row: Row | None) -> dict[str, str]:
    return {
        "Our GPU ms for GPT-2": f"{row.device.milliseconds:.2f}" if row and row.device else "",
        "GB/s": f"{row.gigabytes_per_second:,.0f}" if row and row.gigabytes_per_second else "",
        "Of peak bandwidth": f"{row.fraction_of_peak:.0%}" if row and row.fraction_of_peak else "",
    }


def _format_step_table(rows: list[Row], labels: dict[str, str], columns: dict[str, str], is_detailed: bool) -> str:
    table = []
    for job, label in labels.items():
        by_input = {row.input.removesuffix("_matrices"): row for row in rows if row.job == job}
        shown_rows = [by_input[name] for name in columns if name in by_input]
        if shown_rows:
            peers = dict.fromkeys(peer for row in shown_rows for peer in row.call.speedups)
            cells = {"Job": label, "Against": ", ".join(peers)}
            cells |= {title: _format_speedup(by_input.get(name), is_detailed) for name, title in columns.items()}
            table.append(cells | _format_bandwidth_cells(by_input.get("gpt2")) if is_detailed else cells)
    return format_table(table, _TEXT_COLUMNS)


def _format_paged_table(rows: list[Row]) -> str:
    table = [
        {"Paged state": row.job.removeprefix("paged ")} | _format_bandwidth_cells(row)
        for row in rows
        if row.job.startswith("paged ") and row.input == "gpt2"
    ]
    return format_table(table, _TEXT_COLUMNS)


def _add_caption(table: str, environment: Environment) -> str:
    return f"{table}\n\nMeasured on {format_environment(environment)}."


def create_step_blocks(results: dict[str, Any]) -> dict[str, str]:
    """Markdown for the contents of perf.json, by block name."""
    rows = list(map(parse_row, results["rows"]))
    tables = {
        "gpu-steps-headline": _format_step_table(rows, _HEADLINE_JOBS, _HEADLINE_INPUT_COLUMNS, is_detailed=False),
        "gpu-steps": _format_step_table(rows, _STEP_JOBS, _INPUT_COLUMNS, is_detailed=True),
        "gpu-paged": _format_paged_table(rows),
    }
    return {name: _add_caption(table, results["environment"]) for name, table in tables.items()}


def create_training_blocks(results: TrainingResults) -> dict[str, str]:
    """Markdown for the contents of training.json, by block name."""
    headline_rows = [row for row in results["rows"] if row["name"] in _HEADLINE_TRAINING_ROWS]
    headline, full = (
        _add_caption(f"{describe_workload(results)}\n\n{format_training_table(rows)}", results["environment"])
        for rows in (headline_rows, results["rows"])
    )
    return {"gpu-training-headline": headline, "gpu-training": "\n\n".join([full, *results["notes"]])}
