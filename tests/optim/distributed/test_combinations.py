"""Features together on two ranks, against one plain process. Every pair of choices occurs in some combination."""

import contextlib
import copy
import itertools
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import fused_optim as fo
from tests.optim.distributed.test_distributed import gather_tensors
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.optimizers import OPTIMIZERS, set_train_mode
from tests.support.process_launcher import run_in_process, run_on_ranks
from tests.support.training import get_params, save_and_load

FORMATS = {
    "fp32": {},
    "int8": {"state_format": "int8"},
    "int4": {"state_format": "int4"},
    "fp8 per tensor": {"state_format": "fp8_e4m3", "block_wise": False},
}
# Shards draw other rounding noise than a whole tensor, so runs differ by about the error of their format.
TOLERANCES = {"fp32": 1e-4, "int8": 0.1, "int4": 0.3, "fp8 per tensor": 0.15}
OPTIONS = {
    "default": {},
    "total norm": {"max_grad_norm": 0.1, "skip_nonfinite": True},
    "tensor norms": {"adaptive_clipping": 1.04, "percentile_clipping": 50, "track_norms": True},
    "masks": {"cautious": True, "skip_zeros": True, "skip_nonfinite_tensors": True},
    "in backward": {},
}
SCALERS = {"our scaler": fo.GradScaler, "torch's scaler": torch.amp.GradScaler, "sharded scaler": ShardedGradScaler}
CHOICES = {
    "optimizer": list(OPTIMIZERS),
    "state_format": list(FORMATS),
    "options": list(OPTIONS),
    "wrapper": ["DDP", "FSDP2", "ZeRO"],
    "precision": ["fp32", "bf16 weights", *SCALERS],
    "swap": ["use_ema", "load_fp32_weights", "eval"],
    "saving": ["torch.save", "dcp", "dcp flattened", "dcp.load alone", "full state dict"],
}
"""The scalers run under autocast."""
REFUSED_PAIRS = {
    **{frozenset(("in backward", name)): "step.in.backward" for name in (*SCALERS, "DDP", "ZeRO", "prodigy", "muon")},
    frozenset(("masks", "schedule_free")): "cautious=True",
    frozenset(("masks", "prodigy")): "skip_nonfinite_tensors=True",
    **{frozenset(("masks", name)): "skip_nonfinite_tensors" for name, x in OPTIMIZERS.items() if x.shaped_state_names},
    **{frozenset(("in backward", name)): "step.in.backward" for name, x in OPTIMIZERS.items() if x.shaped_state_names},
}
"""With a pattern of the error message."""
CHECKPOINT_STEP, OVERFLOW_STEP, STEP_COUNT = 3, 1, 5


class Combination(NamedTuple):
    optimizer: str
    state_format: str
    options: str
    wrapper: str
    precision: str
    swap: str
    saving: str

    def get_pairs(self):
        return set(itertools.combinations(enumerate(self), 2))


def get_refusals(values):
    return [REFUSED_PAIRS[pair] for pair in map(frozenset, itertools.combinations(values, 2)) if pair in REFUSED_PAIRS]


def draw_combinations():
    """Covers the pairs greedily. A pair that works occurs without any pair that is refused."""
    rng, factors, combinations = random.Random(0), list(CHOICES.values()), []
    levels = [(index, value) for index, values in enumerate(factors) for value in values]
    missing = dict.fromkeys(pair for pair in itertools.combinations(levels, 2) if pair[0][0] != pair[1][0])
    while missing:
        chosen = dict(next(iter(missing)))
        for index in (index for index in range(len(factors)) if index not in chosen):
            values = [
                x for x in factors[index] if get_refusals(chosen.values()) or not get_refusals([*chosen.values(), x])
            ]
            gains = {x: sum(tuple(sorted([(index, x), y])) in missing for y in chosen.items()) for x in values}
            chosen[index] = max(rng.sample(values, len(values)), key=gains.get)
        combinations.append(combination := Combination(*(chosen[index] for index in range(len(factors)))))
        for pair in [next(iter(missing))] if get_refusals(combination) else combination.get_pairs():
            missing.pop(pair, None)
    return combinations


def create_model(combination):
    """The rows of the second weight end inside blocks, and its shards are uneven."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 70), nn.Tanh(), nn.Linear(70, 9))
    return model.bfloat16() if combination.precision == "bf16 weights" else model


def compute_loss(model, combination, step, rank):
    batch = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(step))[rank]
    with torch.autocast("cpu", enabled=combination.precision in SCALERS):
        loss = model(batch.to(next(model.parameters()).dtype)).float().square().mean()
    overflows = combination.precision in SCALERS and (step, rank) == (OVERFLOW_STEP, 1)
    return loss * torch.inf if overflows else loss


def create_optimizer(params, combination, **options):
    options |= FORMATS[combination.state_format] | OPTIONS[combination.options] | {"min_quantized_size": 100}
    if combination.optimizer != "muon":
        return OPTIMIZERS[combination.optimizer](params, ema_decay=0.5, **options)
    # Under ZeRO a rank may have only matrices, but its groups must equal those of the other rank.
    optimizer = fo.FusedMuon(params, lr=0.02, use_muon=False, ema_decay=0.5, **options)
    optimizer.override([param for param in get_params(optimizer) if param.dim() == 2], use_muon=True)
    return optimizer


@contextlib.contextmanager
def swap_weights(optimizer, combination):
    if combination.swap == "use_ema":
        with optimizer.use_ema():
            yield
        return
    if combination.swap == "load_fp32_weights":
        optimizer.load_fp32_weights(optimizer.ema_weights())
    elif hasattr(optimizer, "eval"):
        optimizer.eval()
    yield
    set_train_mode(optimizer)


def train_one_process(combination):
    """It has no wrapper, scaler or checkpoint. Returns the weights inside the swap, and at the end."""
    model = create_model(combination)
    optimizer = create_optimizer(model.parameters(), combination)
    for step in range(STEP_COUNT):
        if step == CHECKPOINT_STEP:
            with swap_weights(optimizer, combination):
                swapped = optimizer.fp32_weights()
        if step != OVERFLOW_STEP or combination.precision not in SCALERS:
            optimizer.zero_grad()
            for rank in range(2):
                (compute_loss(model, combination, step, rank) / 2).backward()
            optimizer.step()
    return swapped, optimizer.fp32_weights()


class Run:
    """One rank's model, optimizer and scaler."""

    def __init__(self, combination, mesh, model):
        self.combination, self.model = combination, model
        if combination.wrapper == "FSDP2":
            fully_shard(self.model, mesh=mesh)
        else:
            self.model = DistributedDataParallel(self.model)
        if combination.wrapper == "ZeRO":
            self.optimizer = ZeroRedundancyOptimizer(
                self.model.parameters(), lambda params: create_optimizer(params, combination, sharded_over="world")
            )
            self.inner = self.optimizer.optim
        else:
            options = {"sharded_over": "replicated"} if combination.wrapper == "DDP" else {}
            self.inner = self.optimizer = create_optimizer(self.model.parameters(), combination, **options)
        self.scaler = SCALERS.get(combination.precision, fo.GradScaler)("cpu", enabled=combination.precision in SCALERS)
        if combination.options == "in backward":
            self.inner.step_in_backward(bucket_bytes=0)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.scaler.scale(compute_loss(self.model, self.combination, step, dist.get_rank())).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()

    def gather_weights(self):
        if self.combination.wrapper != "ZeRO":
            return gather_tensors(self.inner.fp32_weights())
        indices = {param: index for index, param in enumerate(self.model.parameters())}
        own = dict(zip(map(indices.get, get_params(self.inner)), self.inner.fp32_weights(), strict=True))
        dist.all_gather_object(parts := [None, None], own)
        return [weight for _, weight in sorted((parts[0] | parts[1]).items())]

    def get_local_state(self):
        return [self.inner.fp32_weights(), self.inner.state_dict()["state"]]

    def get_checkpoint(self, **options):
        if self.combination.wrapper != "ZeRO":
            model, optimizer = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
            return {"model": model, "optimizer": optimizer}
        for rank in range(2):
            self.optimizer.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                checkpoint = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return checkpoint

    def load_checkpoint(self, checkpoint):
        passed, expected = checkpoint["optimizer"], copy.deepcopy(checkpoint["optimizer"])
        if self.combination.wrapper == "ZeRO" or self.combination.saving == "torch.save":
            self.model.load_state_dict(checkpoint["model"])
            self.optimizer.load_state_dict(passed)
        else:
            options = StateDictOptions(full_state_dict=self.combination.saving == "full state dict")
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=checkpoint["model"],
                optim_state_dict=passed,
                options=options,
            )
        assert_identical(unwrap_shards(passed), unwrap_shards(expected))

    def resume_from(self, source, directory):
        saving = self.combination.saving
        self.scaler.load_state_dict(source.scaler.state_dict())
        if saving == "torch.save" and self.combination.wrapper != "ZeRO":
            checkpoint = {"model": source.model.state_dict(), "optimizer": source.optimizer.state_dict()}
            return self.load_checkpoint(save_and_load(checkpoint))
        if saving in ("torch.save", "full state dict"):
            return self.load_checkpoint(save_and_load(source.get_checkpoint(full_state_dict=True)))
        flatten = saving == "dcp flattened"
        dcp.save(source.get_checkpoint(flatten_optimizer_state_dict=flatten), checkpoint_id=directory)
        dcp.load(checkpoint := self.get_checkpoint(flatten_optimizer_state_dict=flatten), checkpoint_id=directory)
        if saving != "dcp.load alone" or self.combination.wrapper == "ZeRO":  # That wrapper's state dict is a copy.
            self.load_checkpoint(checkpoint)


def unwrap_shards(nested):
    return tree_map_only(dist.tensor.DTensor, dist.tensor.DTensor.to_local, nested)


def train_two_ranks(combination, mesh, directory):
    """Returns the weights inside the swap, and those of a resumed run at the end."""
    first, second = (Run(combination, mesh, create_model(combination)) for _ in range(2))
    first.train(range(CHECKPOINT_STEP))
    with torch.no_grad():
        compute_loss(first.model, combination, 0, 0)  # The wrapper now keeps weights that the swap must replace.
        with swap_weights(first.inner, combination):
            loss, swapped = compute_loss(first.model, combination, 0, 0), first.gather_weights()
        for param, weight in zip((model := create_model(combination)).parameters(), swapped, strict=True):
            # A bf16 weight is its master with ties rounded away from zero, where torch rounds them to even.
            param.copy_(weight if param.dtype == torch.float32 else (weight.view(torch.int32) | 1).view(torch.float32))
        torch.testing.assert_close(loss, compute_loss(model, combination, 0, 0))
    second.resume_from(first, directory)
    assert_identical(*(unwrap_shards(run.get_local_state()) for run in (second, first)))
    second.train(range(CHECKPOINT_STEP, STEP_COUNT))
    return swapped, second.gather_weights()


def check_refusal(combination, mesh):
    model = create_model(combination)
    with pytest.raises((RuntimeError, ValueError), match="|".join(get_refusals(combination))):
        Run(combination, mesh, model).train([0])
    assert_identical(gather_tensors(model.parameters()), list(create_model(combination).parameters()))


def run_combinations(combinations, directory):
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for index, combination in enumerate(combinations):
        try:
            if get_refusals(combination):
                check_refusal(combination, mesh)
            else:
                results[index] = train_two_ranks(combination, mesh, directory / str(index))
        except BaseException as error:
            raise AssertionError(combination) from error
    return results


def train_references(combinations):
    return [train_one_process(combination) for combination in combinations]


def test_every_pair_of_choices_occurs():
    pairs = set().union(*(combination.get_pairs() for combination in draw_combinations()))
    assert len(pairs) == sum(len(x) * len(y) for x, y in itertools.combinations(CHOICES.values(), 2))


def test_a_combination_agrees_with_one_process_or_is_refused(tmp_path):
    results, other_results = run_on_ranks(2, run_combinations, combinations := draw_combinations(), tmp_path)
    assert_identical(other_results, results)
    # Autocast amplifies a difference of one ulp, so this starts from the same process state as the ranks.
    references = run_in_process(train_references, [combinations[index] for index in results])
    for (index, actual), expected in zip(results.items(), references, strict=True):
        combination = combinations[index]
        initial = [param.detach().float() for param in create_model(combination).parameters()]
        # Lion takes signs, so one that rounding flips is a whole step.
        factor = 2 if combination.optimizer == "lion" else 1
        if (combination.optimizer, combination.state_format) == ("muon", "fp8 per tensor"):
            factor = 2**0.5  # Orthogonalization amplifies the noise to an error of 0.15 in each of the two runs.
        tolerance = TOLERANCES[combination.state_format] * factor
        for pair in zip(actual, expected, strict=True):
            updates = (torch._foreach_sub(weights, initial) for weights in pair)
            assert compute_relative_error(*updates) < tolerance, combination
