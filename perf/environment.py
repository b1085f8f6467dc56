"""Describes the environment of a benchmark result: the commit, the device and the package versions."""

import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import TypedDict

import torch

import mta

_PEER_MODULES = (
    "apex", "apollo_torch", "bitsandbytes", "deepspeed", "dion", "flashoptim", "galore_torch", "gram_newton_schulz",
    "heavyball", "optimi", "optimuon", "prodigyopt", "pytorch_optimizer", "schedulefree", "timm", "torchao",
    "transformers",
)  # fmt: skip
_DISTRIBUTION_NAMES = {"optimi": "torch-optimi"}


class Environment(TypedDict):
    commit: str | None
    device_type: str
    device_name: str
    versions: dict[str, str]


def get_commit() -> str | None:
    """The checkout's commit, or $GIT_COMMIT in a copy without .git."""
    git_directory = shlex.quote(str(Path(__file__).parents[1] / ".git"))
    exit_code, output = subprocess.getstatusoutput(f"git --git-dir {git_directory} rev-parse --short HEAD")
    return os.environ.get("GIT_COMMIT") if exit_code else output


def get_device_name(device: str) -> str:
    if device == "cpu":
        return f"{mta.instruction_set()}, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name(device)


def describe_environment(device: str) -> Environment:
    """`versions` has torch and the peers that have been imported so far."""
    peer_versions = {
        module: distribution.version
        for module in _PEER_MODULES
        if module in sys.modules
        for distribution in list(metadata.distributions(name=_DISTRIBUTION_NAMES.get(module, module)))[:1]
    }
    return Environment(
        commit=get_commit(),
        device_type=torch.device(device).type,
        device_name=get_device_name(device),
        versions={"torch": str(torch.__version__)} | peer_versions,
    )


def format_environment(environment: Environment) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['device_name']}, commit {environment['commit'] or 'unknown'}, {versions}"
