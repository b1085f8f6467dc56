"""`step_in_backward` works under FSDP2 and raises under DistributedDataParallel."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.backward_models import compute_loss, create_model
from tests.support.process_launcher import run_on_ranks

STOCHASTIC_ADAMW = partial(
    fo.FusedAdamW, lr=1e-2, stochastic_rounding=True, state_format="int8", min_quantized_size=100
)


def _create_sharded_model(**options):
    model, mesh = create_model(**options), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _compute_rank_loss(model, batch_index):
    """The ranks get different tokens but run the same layers."""
    return compute_loss(model, batch_index + 100 * dist.get_rank())


def _train_sharded(factory, in_backward, syncs=True, **options):
    optimizer = factory((model := _create_sharded_model(**options)).parameters())
    optimizer.step_in_backward(in_backward, bucket_bytes=4000)
    for step in range(3):
        model.set_requires_gradient_sync(syncs)
        with optimizer.accumulate():
            _compute_rank_loss(model, step).backward()
        model.set_requires_gradient_sync(True)
        before = model.blocks[0][0].weight.to_local().clone()
        _compute_rank_loss(model, step + 2).backward()
        assert torch.equal(model.blocks[0][0].weight.to_local(), before) != in_backward
        optimizer.step()
        optimizer.zero_grad()
        set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    return [(p.to_local(), [each.to_local() for each in optimizer.moments(p).values()]) for p in model.parameters()]


def _check_matches_ordinary_step():
    for factory, options in [
        (STOCHASTIC_ADAMW, {"dtype": torch.bfloat16}),
        (STOCHASTIC_ADAMW, {"dtype": torch.bfloat16, "reentrant": False, "syncs": False}),
        (fo.FusedLAMB, {"reentrant": True}),
        (fo.FusedAdafactor, {}),
    ]:
        assert_identical(_train_sharded(factory, True, **options), _train_sharded(factory, False, **options))


def _check_all_ranks_skip_a_tensor_that_overflows_on_one():
    optimizer = fo.FusedAdamW((model := _create_sharded_model()).parameters(), skip_nonfinite_tensors=True)
    weight = model.blocks[1][0].weight

    def inject_overflow(param):
        if dist.get_rank() == 1:
            param.grad.to_local()[0, 0] = torch.inf

    weight.register_post_accumulate_grad_hook(inject_overflow)
    optimizer.step_in_backward(bucket_bytes=4000)
    before = weight.to_local().clone()
    _compute_rank_loss(model, 0).backward()
    optimizer.step()
    assert list(map(id, optimizer.skipped_params())) == [id(weight)]
    assert torch.equal(weight.to_local(), before)


def _check_unsupported_uses_raise():
    model = _create_sharded_model()
    with pytest.raises(ValueError, match="several ranks"):
        fo.FusedMuon([p for p in model.parameters() if p.dim() == 2]).step_in_backward()
    optimizer = fo.FusedAdamW(model.parameters())
    optimizer.step_in_backward()
    _compute_rank_loss(model, 0).backward()
    with pytest.raises(RuntimeError, match="freed it"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match=r"accumulate\(\)"):
        _compute_rank_loss(model, 0).backward()

    model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))  # It reduces in a final callback.
    before, optimizer = model.weight.full_tensor().detach(), fo.FusedAdamW(model.parameters())
    optimizer.step_in_backward(bucket_bytes=0)
    with pytest.raises(RuntimeError, match="loss scaling"):
        torch.amp.GradScaler("cpu").scale(model(torch.ones(4)).sum()).backward()
    assert_identical(model.weight.full_tensor().detach(), before)

    replica = DistributedDataParallel(create_model(), find_unused_parameters=True)
    optimizer = fo.FusedAdamW(replica.parameters())
    optimizer.step_in_backward()
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*FSDP2"):
        _compute_rank_loss(replica, 0)
    optimizer.step_in_backward(False)
    _compute_rank_loss(replica, 0).backward()


def _run_all_checks():
    _check_matches_ordinary_step()
    _check_all_ranks_skip_a_tensor_that_overflows_on_one()
    _check_unsupported_uses_raise()


def test_step_in_backward_on_two_ranks():
    run_on_ranks(2, _run_all_checks)
