"""Steps of the optimizers that torch does not fuse, against their reference implementations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fused_optim as fo
from perf.checks import Expected
from perf.formulas import expect_reference, expect_torch
from perf.inputs import get_gradients
from perf.job import Job, OptimizerFactory, create_step_setup
from perf.optimizer_jobs import QUANTIZABLE_INPUTS
from perf.peak_bandwidth import Traffic
from perf.peers import compile_optimizer, create_peer_factory

# The settings with which transformers' Trainer runs Adafactor.
TRAINER_ADAFACTOR_SETTINGS = {"lr": 1e-3, "scale_parameter": False, "relative_step": False}
# The check needs a first update above fp32's resolution. The timed steps repeat one gradient, so d would overflow.
PRODIGY_SETTINGS = {"d0": 1e-2, "growth_rate": 1.0}


def wrap_in_train_mode(factory: OptimizerFactory) -> OptimizerFactory:
    def create_optimizer(groups: Any) -> torch.optim.Optimizer:
        optimizer = factory(groups)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return create_optimizer


class SparseGradientStepper:
    """Steps with every 16th row of each dense gradient, as the sparse gradient of an embedding."""

    def __init__(self, factory: OptimizerFactory, groups: Any) -> None:
        self._optimizer = factory(groups)
        self._params = [param for group in groups for param in group["params"]]
        self._indices = [torch.arange(0, len(param), 16, device=param.device)[None] for param in self._params]

    def step(self) -> None:
        dense_grads = get_gradients(self._params)
        for param, grad, indices in zip(self._params, dense_grads, self._indices, strict=True):
            param.grad = torch.sparse_coo_tensor(indices, grad[::16], grad.shape, check_invariants=False)
        self._optimizer.step()
        for param, grad in zip(self._params, dense_grads, strict=True):
            param.grad = grad


def create_foreach_and_loop_peers(package: str, path: str, **settings: Any) -> dict[str, OptimizerFactory]:
    """foreach is faster on a GPU, and the loop is often faster on a CPU."""
    return {
        f"{package} {name}": create_peer_factory(path, **settings, foreach=name == "foreach")
        for name in ("foreach", "loop")
    }


def create_jobs(
    title: str, name: str, expected: Expected, peers: dict[str, OptimizerFactory], traffic: Traffic, *,
    compiled_peer: str | None = None, **settings: Any,
) -> Iterator[Job]:  # fmt: skip
    """`compiled_peer` names the peer that is also timed under torch.compile."""
    setup = create_step_setup(wrap_in_train_mode(partial(getattr(fo, f"Fused{name}"), **settings)), expected)
    setups = {label: create_step_setup(wrap_in_train_mode(factory), expected) for label, factory in peers.items()}
    yield Job(title, setup, setups, traffic, QUANTIZABLE_INPUTS)
    if compiled_peer:
        compiled_setup = create_step_setup(
            partial(compile_optimizer, factory=wrap_in_train_mode(peers[compiled_peer])), expected
        )
        yield Job(
            f"{title} beside torch.compile", setup, {f"{compiled_peer} compiled": compiled_setup}, traffic, ("gpt2",)
        )


def create_reference_jobs() -> Iterator[Job]:
    for name in ("NAdam", "RAdam", "Adamax", "Adadelta"):
        peers = create_foreach_and_loop_peers("torch", f"torch.optim.{name}")
        yield from create_jobs(name, name, expect_torch(name), peers, Traffic(28), compiled_peer="torch foreach")

    peers = {"bitsandbytes": create_peer_factory("bitsandbytes.optim.AdEMAMix")}
    yield from create_jobs("AdEMAMix", "AdEMAMix", expect_reference("AdEMAMix"), peers, Traffic(36))

    peers = create_foreach_and_loop_peers("optimi", "optimi.StableAdamW", lr=1e-3)
    peers["optimi Triton"] = create_peer_factory("optimi.StableAdamW", "cuda", lr=1e-3, triton=True)
    yield from create_jobs(
        "StableAdamW", "StableAdamW", expect_reference("StableAdamW"), peers, Traffic(28, read=8), lr=1e-3
    )

    name, peers = "AdamWScheduleFree", create_foreach_and_loop_peers("schedulefree", "schedulefree.AdamWScheduleFree")
    yield from create_jobs("schedule-free AdamW", name, expect_reference(name), peers, Traffic(28))

    settings: Any = PRODIGY_SETTINGS
    expected, peers = (
        expect_reference("Prodigy", **settings),
        {"prodigyopt": create_peer_factory("prodigyopt.Prodigy", **settings)},
    )
    yield from create_jobs(
        "Prodigy", "Prodigy", expected, peers, Traffic(36, read=16), compiled_peer="prodigyopt", **settings
    )

    for title, settings, read_bytes in (
        ("Adafactor", TRAINER_ADAFACTOR_SETTINGS, 8),
        ("Adafactor relative step", {}, 12),
    ):
        peers = {"transformers": create_peer_factory("transformers.optimization.Adafactor", **settings)}
        expected = expect_reference("Adafactor", **settings)
        yield from create_jobs(title, "Adafactor", expected, peers, Traffic(12, read=read_bytes), **settings)

    peers = {"came-pytorch": create_peer_factory("came_pytorch.CAME", lr=1e-4)}
    yield from create_jobs("CAME", "CAME", expect_reference("CAME"), peers, Traffic(20, read=16), lr=1e-4)

    classes = fo.FusedSparseAdam, torch.optim.SparseAdam
    ours, peer = (partial(SparseGradientStepper, each) for each in classes)
    expected = Expected(peer)
    yield Job(
        "SparseAdam",
        create_step_setup(ours, expected),
        {"torch": create_step_setup(peer, expected)},
        inputs=("square",),
    )
