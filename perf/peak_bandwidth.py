"""Measures the peak bandwidth for a job's memory traffic, with plain torch ops that are timed alongside the job."""

from functools import cache
from typing import NamedTuple

import torch

from perf.timing import Candidate

_CPU_PROBE_SIZE = 2**26
# A fast GPU takes over a millisecond to copy these 2 GiB, so its cache and the launch latency are negligible.
_GPU_PROBE_SIZE = 2**29
_HOST_LINK_PROBE_BYTES = 2**29


class Traffic(NamedTuple):
    """The minimum bytes per element that a job moves, by the kind of pass that moves them."""

    update: float = 0
    """In passes that write only what they have read."""
    read: float = 0
    """In passes that write nothing."""
    copy: float = 0
    """In passes with an output that they do not read."""
    host_link: float = 0
    """Read from pinned host memory plus written back to it. The link is so slow that device memory is not counted."""


class Probe(NamedTuple):
    candidate: Candidate
    bytes_moved: int
    kinds: tuple[str, ...]
    """The fields of Traffic whose bandwidth it measures."""


@cache
def _create_memory_probes(device: str) -> dict[str, Probe]:
    a, b = (torch.randn(_CPU_PROBE_SIZE if device == "cpu" else _GPU_PROBE_SIZE, device=device) for _ in range(2))
    size, copy = a.nbytes, Candidate(lambda: a.copy_(b))
    if device != "cpu":
        return {"probe copy_": Probe(copy, 2 * size, ("update", "read", "copy"))}
    return {
        "probe mul_": Probe(Candidate(lambda: a.mul_(1.0)), 2 * size, ("update",)),
        "probe add_": Probe(Candidate(lambda: a.add_(b)), 3 * size, ("update",)),
        "probe sum": Probe(Candidate(a.sum), size, ("read",)),
        "probe dot": Probe(Candidate(lambda: a.dot(b)), 2 * size, ("read",)),
        "probe copy_": Probe(copy, 2 * size, ("copy",)),
        "probe mul": Probe(Candidate(lambda: torch.mul(b, 1.0, out=a)), 2 * size, ("copy",)),
    }


@cache
def _create_host_link_probes(device: str) -> dict[str, Probe]:
    on_host = torch.zeros(2, _HOST_LINK_PROBE_BYTES, dtype=torch.uint8, pin_memory=True)
    on_device = torch.zeros_like(on_host, device=device)
    download_stream = torch.cuda.Stream(device)

    def copy_both_ways() -> None:
        # Events on the current stream time this call, so the second stream forks from it and joins it again.
        download_stream.wait_stream(torch.cuda.current_stream())
        on_device[0].copy_(on_host[0], non_blocking=True)
        with torch.cuda.stream(download_stream):
            on_host[1].copy_(on_device[1], non_blocking=True)
        torch.cuda.current_stream().wait_stream(download_stream)

    return {"probe host link": Probe(Candidate(copy_both_ways), on_host.nbytes, ("host_link",))}


def _select_probes(traffic: Traffic, device: str) -> dict[str, Probe]:
    probes = (_create_host_link_probes if traffic.host_link else _create_memory_probes)(device)
    return {name: probe for name, probe in probes.items() if any(getattr(traffic, kind) for kind in probe.kinds)}


def get_probe_candidates(traffic: Traffic, device: str) -> dict[str, Candidate]:
    return {name: probe.candidate for name, probe in _select_probes(traffic, device).items()}


def compute_peak_rate(traffic: Traffic, seconds: dict[str, float], device: str) -> float | None:
    """Bytes per second for `traffic` if each kind of pass ran like its best probe, or None if a probe has no time."""
    probes = _select_probes(traffic, device)
    if not probes.keys() <= seconds.keys():
        return None

    def find_best_rate(kind: str) -> float:
        return max(probe.bytes_moved / seconds[name] for name, probe in probes.items() if kind in probe.kinds)

    return sum(traffic) / sum(size / find_best_rate(kind) for kind, size in traffic._asdict().items() if size)
