"""The result of one job on one input, as a table and as a chart."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perf.markdown import format_table

_TEXT_COLUMNS = ("Job", "Input", "Speed against", "Call against", "Device against")


@dataclass(frozen=True)
class Times:
    """Our time, and each peer's time divided by ours, all measured with the same method."""

    milliseconds: float
    speedups: dict[str, float]


@dataclass(frozen=True)
class Row:
    job: str
    input: str
    call: Times
    device: Times | None
    """The GPU's time alone. Only large inputs on a GPU have it."""
    gigabytes_per_second: float | None
    peak_gigabytes_per_second: float | None

    @property
    def fraction_of_peak(self) -> float | None:
        rate, peak = self.gigabytes_per_second, self.peak_gigabytes_per_second
        return rate / peak if rate and peak else None

    @property
    def worst_ratio(self) -> float:
        """The minimum of our speedups and our fraction of peak bandwidth. Below 1, a peer or a probe is faster."""
        speedups = [ratio for times in (self.call, self.device) if times for ratio in times.speedups.values()]
        return min([*speedups, self.fraction_of_peak or float("inf")])


def parse_row(fields: dict[str, Any]) -> Row:
    """Inverts `dataclasses.asdict`."""
    times: dict[str, Any] = {key: Times(**fields[key]) for key in ("call", "device") if fields[key]}
    return Row(**fields | times)


def _format_times(times: Times | None) -> tuple[str, str]:
    if times is None:
        return "", ""
    ratios = sorted(times.speedups.items(), key=lambda item: item[1])
    return f"{times.milliseconds:.3g}", ", ".join(f"{name} {x:.{2 if x < 10 else 0}f}x" for name, x in ratios)


def _format_cells(row: Row, on_gpu: bool) -> dict[str, str]:
    call_time, call_ratios = _format_times(row.call)
    names = {"Job": row.job, "Input": row.input}
    bandwidth = {
        "GB/s": "" if row.gigabytes_per_second is None else f"{row.gigabytes_per_second:.0f}",
        "Peak GB/s": "" if row.peak_gigabytes_per_second is None else f"{row.peak_gigabytes_per_second:.0f}",
        "Of peak": "" if row.fraction_of_peak is None else f"{row.fraction_of_peak:.0%}",
    }
    if not on_gpu:
        return names | {"ms": call_time} | bandwidth | {"Speed against": call_ratios}
    device_time, device_ratios = _format_times(row.device)
    call = {"Call ms": call_time, "Call against": call_ratios}
    return names | call | {"Device ms": device_time} | bandwidth | {"Device against": device_ratios}


def format_results(rows: list[Row], on_gpu: bool) -> str:
    return format_table([_format_cells(row, on_gpu) for row in rows], _TEXT_COLUMNS)


def save_chart(rows: list[Row], path: Path, title: str) -> None:
    from matplotlib.figure import Figure

    compared = [row for row in reversed(rows) if row.call.speedups]
    best = [(row, *min(row.call.speedups.items(), key=lambda item: item[1])) for row in compared]
    figure = Figure(figsize=(9, 1.2 + 0.28 * len(best)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([f"{row.job}: {row.input}" for row, _, _ in best], [ratio - 1 for _, _, ratio in best], left=1)
    axes.bar_label(bars, [f"{ratio:.1f}x {name}" for _, name, ratio in best], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed relative to the fastest peer", title=title)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.35, y=0.01)
    figure.savefig(path, dpi=90)
