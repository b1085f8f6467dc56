"""GaLore and APOLLO against their authors' packages. A time is the mean over one period of the projectors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fused_optim import FusedAPOLLO, FusedGaLore
from perf.checks import TOLERANCE_16_BIT, Expected
from perf.inputs import Input
from perf.job import Job, OptimizerFactory, Setup, create_checked_parameters
from perf.peers import create_peer_factory
from perf.timing import Candidate, measure_call_seconds
from tests.support import low_rank_reference

# These are the defaults of Hugging Face's Trainer.
PERIOD, MAX_RANK = 200, 128
INPUTS = ("gpt2_layer", "small_matrices", "lora")


def _create_mean_step_setup(factory: OptimizerFactory, reference_class: Any, **group_keys: Any) -> Setup:
    def setup(case: Input, device: str) -> Candidate:
        rank = min(MAX_RANK, min(map(min, case.shapes)) // 4)

        def create_optimizer(create: Any, groups: Any, gap: int = PERIOD) -> Any:
            settings = {"rank": rank, "update_proj_gap": gap, "proj_type": "std"} | group_keys
            return create([group | settings for group in groups])

        # A random gradient has close singular values, so an SVD in fp32 gives inexact vectors.
        expected = Expected(partial(create_optimizer, reference_class), TOLERANCE_16_BIT)
        groups = case.create_groups(
            create_checked_parameters(partial(create_optimizer, factory), expected, case, device)
        )
        # A whole period would take minutes, so the two kinds of step are timed separately.
        refreshing, ordinary = (Candidate(create_optimizer(factory, groups, gap).step) for gap in (1, 10**9))
        refresh_seconds, step_seconds = (
            measure_call_seconds({"step": candidate}, device, budget_seconds)["step"]
            for candidate, budget_seconds in ((refreshing, 0), (ordinary, 1))
        )
        return ordinary._replace(seconds=(refresh_seconds + (PERIOD - 1) * step_seconds) / PERIOD)

    return setup


def _has_only_matrices(case: Input, device: str) -> bool:
    return all(len(shape) == 2 for shape in case.shapes)


def _create_job(name: str, ours: OptimizerFactory, peer_path: str, reference_class: Any, **group_keys: Any) -> Job:
    peer_name, peer = f"{name.lower()}-torch", create_peer_factory(peer_path, no_deprecation_warning=True)
    our_setup, peer_setup = (_create_mean_step_setup(each, reference_class, **group_keys) for each in (ours, peer))
    return Job(name, our_setup, {peer_name: peer_setup}, inputs=INPUTS, is_applicable=_has_only_matrices)


def create_low_rank_jobs() -> Iterator[Job]:
    yield _create_job("GaLore", FusedGaLore, "galore_torch.GaLoreAdamW", low_rank_reference.GaLore, scale=0.25)
    yield _create_job(
        "APOLLO", FusedAPOLLO, "apollo_torch.APOLLOAdamW", low_rank_reference.APOLLO, scale=1.0, proj="random",
        scale_type="channel",
    )  # fmt: skip
