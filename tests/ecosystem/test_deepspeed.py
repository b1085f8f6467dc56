from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

import fused_optim as fo
from fused_optim.compat import deepspeed as adapter
from fused_optim.compat.apex.optimizers import FusedAdam
from tests.optim.distributed.test_distributed import make_mlp, train_mlp
from tests.support import reference
from tests.support.assertions import compute_relative_error
from tests.support.process_launcher import run_on_ranks

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the ecosystem extra")

ADAM_SETTINGS = {"lr": 0.01, "eps": 1e-5, "weight_decay": 0.1}
LION_SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.99)}
# The client optimizer, the reference, whether to offload, and the relative tolerance for the weight update.
CLIENT_OPTIMIZERS = [
    (partial(fo.FusedAdamW, **ADAM_SETTINGS), partial(torch.optim.AdamW, **ADAM_SETTINGS), False, 1e-4),
    (
        partial(fo.FusedAdamW, state_format="int8", min_quantized_size=0, **ADAM_SETTINGS),
        partial(torch.optim.AdamW, **ADAM_SETTINGS),
        False,
        0.02,
    ),
    (partial(FusedAdam, **ADAM_SETTINGS), partial(torch.optim.AdamW, **ADAM_SETTINGS), False, 1e-4),
    (partial(adapter.DeepSpeedCPUAdam, **ADAM_SETTINGS), partial(torch.optim.AdamW, **ADAM_SETTINGS), True, 1e-4),
    (partial(adapter.DeepSpeedCPULion, **LION_SETTINGS), partial(reference.Lion, **LION_SETTINGS), True, 0.02),
]


def make_param_groups(model):
    return [{"params": [p for p in model.parameters() if (p.dim() == 2) == is_matrix]} for is_matrix in (True, False)]


def _check_zero_stages(directory):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    deepspeed.ops.__compatible_ops__ = {}  # Otherwise it compiles its shared-memory collectives.

    def build_engine(factory, stage, offload):
        config = {
            "train_micro_batch_size_per_gpu": 6,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
            | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        model = make_mlp()
        return deepspeed.initialize(model=model, optimizer=factory(make_param_groups(model)), config=config)[0]

    def train_engine(engine, steps):
        for step in steps:
            x = torch.randn(12, 129, generator=torch.Generator().manual_seed(step))[dist.get_rank() :: 2]
            engine.backward((engine(x) - x[:, :1]).square().mean())
            engine.step()
        return [safe_get_full_fp32_param(p) for p in engine.module.parameters()]

    for stage in (1, 2, 3):
        for factory in (fo.FusedLAMB, partial(fo.FusedAdamW, max_grad_norm=1.0, sharded_over="world")):
            with pytest.raises(ValueError, match="flat buffer"):
                train_engine(build_engine(factory, stage, False), [0])

    for index, (factory, make_reference, offload, tolerance) in enumerate(CLIENT_OPTIMIZERS):
        initial_model, reference_model = make_mlp(), make_mlp()
        train_mlp(reference_model, make_reference(make_param_groups(reference_model)))
        for stage in (1, 2, 3):
            engine = build_engine(factory, stage, offload)
            train_engine(engine, range(2))
            engine.save_checkpoint(directory, f"{index}-{stage}")
            weights = train_engine(engine, range(2, 4))
            deltas = [
                [p - q for p, q in zip(params, initial_model.parameters(), strict=True)]
                for params in (weights, reference_model.parameters())
            ]
            assert compute_relative_error(*deltas) < tolerance, (index, stage)
            resumed = build_engine(factory, stage, offload)
            resumed.load_checkpoint(directory, f"{index}-{stage}")
            assert compute_relative_error(train_engine(resumed, range(2, 4)), weights) == 0, (index, stage)


def test_zero_stages_equal_one_process_and_resume(tmp_path):
    run_on_ranks(2, _check_zero_stages, str(tmp_path))
