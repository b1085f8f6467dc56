"""The real megatron-core on 2 gloo ranks, after `compat.install`. The reference is Megatron with torch's optimizer."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fused_optim import compat
from tests.ecosystem import megatron_on_cpu
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.process_launcher import run_on_ranks

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs the ecosystem extra")

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
DISTRIBUTED = BF16 | {"use_distributed_optimizer": True}
PRECISION_AWARE_OPTIONS = DISTRIBUTED | {"use_precision_aware_optimizer": True}
COMMON_CASES = {
    "fp32": ("LayerNorm", {}),
    "sgd": ("RMSNorm", {"optimizer": "sgd"}),
    "bf16": ("RMSNorm", BF16),
    "distributed": ("LayerNorm", DISTRIBUTED),
}
PRECISION_AWARE_CASES = {
    "remainders": ("LayerNorm", PRECISION_AWARE_OPTIONS),
    "fp32 masters": ("LayerNorm", PRECISION_AWARE_OPTIONS | {"store_param_remainders": False}),
    "bf16 moments": (
        "LayerNorm",
        PRECISION_AWARE_OPTIONS | {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16},
    ),
    "fp8 and fp16": (
        "LayerNorm",
        PRECISION_AWARE_OPTIONS
        | {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16, "main_params_dtype": torch.float16},
    ),
}


class TrainingRun:
    def __init__(self, normalization, options, seed=0):
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig

        torch.manual_seed(seed)
        config = TransformerConfig(
            num_layers=1, hidden_size=64, num_attention_heads=2, normalization=normalization, hidden_dropout=0,
            attention_dropout=0, use_cpu_initialization=True, **(BF16 if options.get("bf16") else {}),
        )  # fmt: skip
        self.gpt = GPTModel(config, get_gpt_layer_local_spec(normalization=normalization), 128, 16)
        self.gpt.to(config.params_dtype)
        self.is_distributed = options.get("use_distributed_optimizer", False)
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=self.is_distributed
        )
        self.model = DistributedDataParallel(config, ddp_config, self.gpt)
        settings = OptimizerConfig(lr=1e-2, min_lr=0, weight_decay=0.1, clip_grad=0.5, adam_eps=1e-5, **options)
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        self.norms = []

    def train(self, steps):
        """The gradients do not depend on the weights, so that one weight's rounding cannot spread to the others."""
        for step in steps:
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
            sum((p * torch.randn(p.shape, generator=generator)).sum() for p in self.gpt.parameters()).backward()
            self.finish_step()
        return self.clone_weights()

    def finish_step(self):
        self.model.finish_grad_sync()
        has_stepped, norm, _ = self.optimizer.step()
        assert has_stepped
        self.norms.append(float(norm))

    def overfit_batch(self):
        tokens, losses = torch.arange(32).view(2, 16), []
        for _ in range(8):
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            mask = torch.ones(1, 1, 16, 16).triu(1).bool()
            loss = self.model(tokens, tokens % 16, mask, labels=tokens + 1).mean()
            loss.backward()
            self.finish_step()
            losses.append(loss.item())
        return losses

    def clone_weights(self):
        return [p.detach().clone() for p in self.gpt.parameters()]

    def get_sharded_state(self, sharding, is_loading):
        model = self.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": sharding}
        return {"model": model, "optimizer": self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)}

    def save(self, directory, sharding):
        from megatron.core import dist_checkpointing

        directory.mkdir(exist_ok=True)
        dist.barrier()
        if sharding:
            dist_checkpointing.save(self.get_sharded_state(sharding, False), str(directory))
        else:
            torch.save(
                {"model": self.gpt.state_dict(), "optimizer": self.optimizer.state_dict()},
                self.get_rank_path(directory),
            )
            if self.is_distributed:
                self.optimizer.save_parameter_state(str(directory / "shards"))
        dist.barrier()

    def load(self, directory, sharding):
        from megatron.core import dist_checkpointing

        if sharding:
            saved = dist_checkpointing.load(self.get_sharded_state(sharding, True), str(directory))
        else:
            saved = torch.load(self.get_rank_path(directory))
        self.gpt.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.is_distributed and not sharding:
            self.optimizer.load_parameter_state(str(directory / "shards"))

    def get_rank_path(self, directory):
        return directory / f"rank{dist.get_rank()}"


def _run_cases(libraries, cases, directory, reference_directory):
    warnings.simplefilter("ignore")
    for library in libraries:
        compat.install(library)
    from megatron.core import parallel_state
    from megatron.core.extensions.transformer_engine import HAVE_TE

    assert not HAVE_TE
    with megatron_on_cpu.redirect_cuda_to_cpu():
        parallel_state.initialize_model_parallel()
        return _collect_results(libraries, cases, directory, reference_directory)


def _collect_results(libraries, cases, directory, reference_directory):
    results = {}
    for name, case in cases.items():
        training = TrainingRun(*case)
        result = results[name] = {"start": training.clone_weights(), "resumed": [], "resumed from torch": []}
        training.train(range(3))
        shardings = ["dp_reshardable", "fully_reshardable"] if training.is_distributed else ["by parameter"]
        shardings = [None] if name == "sgd" else [None, *shardings]  # Megatron cannot load SGD from sharded files.
        checkpoints = [(Path(directory, f"{name} {sharding}"), sharding) for sharding in shardings]
        for checkpoint in checkpoints:
            training.save(*checkpoint)
        result |= {"end": training.train(range(3, 6)), "norms": list(training.norms)}
        result |= {"losses": training.overfit_batch(), "norm": type(training.gpt.decoder.final_layernorm)}
        result["optimizer"] = type(training.optimizer.chained_optimizers[0].optimizer)
        for checkpoint in checkpoints if libraries else ():
            resumed = TrainingRun(*case, seed=1)
            resumed.load(*checkpoint)
            result["resumed"].append(resumed.train(range(3, 6)))
        for sharding in shardings if libraries and name in COMMON_CASES else ():
            resumed = TrainingRun(*case, seed=1)
            resumed.load(Path(reference_directory, f"{name} {sharding}"), sharding)
            result["resumed from torch"].append(resumed.train(range(3, 6)))
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Maps the installed library's name to the results of both ranks."""
    reference = tmp_path_factory.mktemp("torch")
    results = {None: run_on_ranks(2, _run_cases, [], COMMON_CASES, reference, None)}
    results["apex"] = run_on_ranks(2, _run_cases, ["apex"], COMMON_CASES, tmp_path_factory.mktemp("apex"), reference)
    libraries, directory = ["apex", "transformer_engine"], tmp_path_factory.mktemp("engine")
    results["transformer_engine"] = run_on_ranks(
        2, _run_cases, libraries, COMMON_CASES | PRECISION_AWARE_CASES, directory, reference
    )
    return results


CASES = [("apex", name) for name in COMMON_CASES] + [
    ("transformer_engine", name) for name in COMMON_CASES | PRECISION_AWARE_CASES
]


def compute_deltas(weights, result):
    return [end.double() - start.double() for end, start in zip(weights, result["start"], strict=True)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("library", "name"), CASES)
def test_megatron_trains_saves_and_resumes(runs, library, name):
    (fused, other_rank), baseline = (
        (rank_results[name] for rank_results in runs[library]),
        runs[None][0].get(name, runs[None][0]["distributed"]),
    )
    assert fused["optimizer"].__module__.startswith(f"fused_optim.compat.{'apex' if name == 'sgd' else library}")
    assert baseline["optimizer"].__module__.startswith("torch.optim")
    assert fused["norm"] is getattr(torch.nn, (COMMON_CASES | PRECISION_AWARE_CASES)[name][0])
    assert_identical(other_rank["end"], fused["end"])
    assert fused["norms"] == pytest.approx(baseline["norms"], rel=1e-5) and min(fused["norms"]) > 0.5
    assert fused["losses"][-1] < fused["losses"][0] - (0.01 if name == "sgd" else 1)

    for weights in (fused["end"], *fused["resumed from torch"]):
        if name in ("fp32", "sgd"):
            assert_close(weights, baseline["end"])
        else:  # With exact moments, a few masters still round to the other bf16 neighbour.
            tolerance = {"bf16 moments": 1e-2, "fp8 and fp16": 1e-1}.get(name, 1e-3)
            assert (
                compute_relative_error(compute_deltas(weights, fused), compute_deltas(baseline["end"], baseline))
                < tolerance
            )
    assert fused["resumed"]
    for weights in fused["resumed"]:
        assert_identical(weights, fused["end"])
