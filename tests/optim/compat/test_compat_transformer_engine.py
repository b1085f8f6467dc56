"""Transformer Engine's FusedAdam. tests/ecosystem/test_megatron.py drives it with the real megatron-core."""

import copy
import pickle

import pytest
import torch

from fused_optim.compat.transformer_engine import FusedAdam
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.formats import FLOAT_DTYPES
from tests.support.process_launcher import run_on_ranks
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

SHAPES = [(64, 80), (7,)]
SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1}
MOMENT_DTYPES = [*FLOAT_DTYPES, torch.uint8]


def make_optimizer(params, moment_dtype=torch.float32, **options):
    options = {"master_weights": True, "exp_avg_dtype": moment_dtype, "exp_avg_sq_dtype": moment_dtype} | options
    return FusedAdam(params, **SETTINGS, **options)


def get_master_weights(optimizer):
    """Reconstructs the masters as Transformer Engine does: an int16 remainder is added to the weight's bits."""
    saved = [(p.detach(), optimizer.get_unscaled_state(p, "master_param")) for p in get_params(optimizer)]
    return [
        (p.float().view(torch.int32) + master).view(torch.float32) if master.dtype == torch.int16 else master
        for p, master in saved
    ]


@pytest.mark.parametrize("store_remainders", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_decoupled_fp32_gradients_update_the_masters_as_in_torch(device, dtype, store_remainders):
    params = make_params(SHAPES, device, dtype)
    exact = torch.optim.AdamW(clone_params(params, torch.float64, "cpu"), **SETTINGS)
    fused = make_optimizer(params, use_decoupled_grad=True, store_param_remainders=store_remainders)
    unrelated = params[0].grad = torch.full_like(params[0], torch.nan)
    for step in range(5):
        train(exact, [step])
        for p, reference_param in zip(params, get_params(exact), strict=True):
            p.decoupled_grad = reference_param.grad.to(device, torch.float32)
        assert fused.step(lambda: 3) == 3
    assert_close(get_master_weights(fused), get_params(exact))
    for p, reference_param in zip(params, get_params(exact), strict=True):
        assert list(fused.state[p]) == ["exp_avg", "exp_avg_sq", "master_param"]
        assert_close([fused.get_unscaled_state(p, "exp_avg")], [exact.state[reference_param]["exp_avg"]])
        is_remainder = store_remainders and dtype == torch.bfloat16
        assert fused.get_unscaled_state(p, "master_param").dtype == (torch.int16 if is_remainder else torch.float32)
    assert params[0].grad is unrelated and params[1].grad is None and params[0].grad_dtype == dtype

    fused.zero_grad(set_to_none=False)
    assert not params[0].decoupled_grad.any()
    fused.zero_grad()
    before = take_snapshot(fused)
    fused.step()
    assert_identical(take_snapshot(fused), before)


@pytest.mark.parametrize(
    ("moment_dtype", "itemsize", "tolerance"),
    [(torch.float16, 2, 1e-3), (torch.bfloat16, 2, 1e-2), (torch.uint8, 1, 1e-1)],
)
def test_low_precision_moments_match_torch_and_save_memory(device, moment_dtype, itemsize, tolerance):
    params = make_params(SHAPES[:1], device)
    initial_params, exact = (
        clone_params(params),
        torch.optim.AdamW(clone_params(params, torch.float64, "cpu"), **SETTINGS),
    )
    fused = train(make_optimizer(params, moment_dtype), 10, size=1e-5)  # Without scales, fp16 and FP8 would lose these.
    train(exact, 10, size=1e-5)
    assert (
        compute_relative_error([params[0] - initial_params[0]], [get_params(exact)[0] - initial_params[0].cpu()])
        < tolerance
    )
    stored = [tensor for key, tensor in fused.state_store.get_entries(params[0]).items() if key.startswith("exp_avg")]
    assert sum(tensor.nbytes for tensor in stored) <= 2 * itemsize * params[0].numel() * 1.05


@pytest.mark.parametrize("store_remainders", [False, True])
@pytest.mark.parametrize("moment_dtype", MOMENT_DTYPES)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_every_resume_path_is_bit_exact(dtype, moment_dtype, store_remainders):
    def make_fresh_optimizer():
        return make_optimizer(
            make_params(SHAPES, dtype=dtype, seed=1), moment_dtype, store_param_remainders=store_remainders
        )

    def load_model(optimizer):
        for p, source in zip(get_params(optimizer), get_params(first), strict=True):
            p.data.copy_(source)

    first = train(make_fresh_optimizer(), 3)
    saved = save_and_load(first.state_dict())
    for state in saved["state"].values():
        assert state.keys() == {"exp_avg", "exp_avg_sq", "master_param"}
        assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.float32

    model_first, model_last, manual = make_fresh_optimizer(), make_fresh_optimizer(), make_fresh_optimizer()
    load_model(model_first)
    model_first.load_state_dict(saved)
    model_last.load_state_dict(saved)
    load_model(model_last)
    load_model(manual)
    manual.load_state_dict(saved | {"state": {}})
    for p, source in zip(get_params(manual), get_params(first), strict=True):
        for name in first.state[source]:
            manual.set_scaled_state(p, name, first.get_unscaled_state(source, name))
    without_model, saved_again = make_fresh_optimizer(), make_fresh_optimizer()
    for p, source in zip(get_params(without_model) + get_params(saved_again), 2 * get_params(first), strict=True):
        if first.state_dict()["state"][0]["master_param"].dtype != torch.float32 or p.dtype == torch.float32:
            p.data.copy_(source)  # Only an fp32 master of a 16-bit weight has all of that weight.
    without_model.load_state_dict(saved)
    saved_again.load_state_dict(save_and_load(without_model.state_dict()))
    others = [
        without_model,
        saved_again,
        model_first,
        model_last,
        manual,
        copy.deepcopy(first),
        pickle.loads(pickle.dumps(first)),
    ]
    train(first, [3, 4])
    for other in others:
        assert_identical(take_snapshot(train(other, [3, 4])), take_snapshot(first))


@pytest.mark.parametrize("master_dtype", [torch.int16, torch.float16, torch.float32])
@pytest.mark.parametrize("moment_dtype", MOMENT_DTYPES)
def test_loading_placeholders_does_not_modify_the_weights(moment_dtype, master_dtype):
    params = [p for dtype in FLOAT_DTYPES for p in make_params(SHAPES, dtype=dtype)]
    fused, before = (
        make_optimizer(params, moment_dtype, store_param_remainders=master_dtype == torch.int16),
        clone_params(params),
    )
    dtypes = {"exp_avg": moment_dtype, "exp_avg_sq": moment_dtype, "master_param": master_dtype}
    # All bits set is a NaN in every float dtype.
    state = {
        index: {
            name: torch.full((p.numel() * state_dtype.itemsize,), -1).byte().view(state_dtype).view_as(p)
            for name, state_dtype in dtypes.items()
        }
        for index, p in enumerate(params)
        if master_dtype != torch.int16 or p.dtype != torch.float16
    }
    fused.load_state_dict(fused.state_dict() | {"state": state})
    assert_identical(params, before)
    assert all(fused.state[params[index]].keys() == dtypes.keys() for index in state)


def test_transformer_engine_checkpoint_loads():
    """Transformer Engine rounds ties to even, and its master of an fp32 weight is stale."""
    master = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 0.3])
    params, zeros = [master.bfloat16(), master.clone()], torch.zeros(4)
    state = [{"exp_avg": zeros, "exp_avg_sq": zeros, "master_param": saved_master} for saved_master in (master, zeros)]
    fused = make_optimizer(params)
    groups = [{"params": [0, 1], "step": 9, "bias_correction": True, "eps": 1e-8, **SETTINGS}]
    fused.load_state_dict({"state": dict(enumerate(state)), "param_groups": groups})
    assert_close(get_master_weights(fused), [master, master], rtol=2**-23, atol=0)
    for p, saved in zip(params, state, strict=True):
        fused.set_scaled_state(p, "master_param", saved["master_param"])
    assert_identical(get_master_weights(fused), [master, master])


@pytest.mark.parametrize("arguments", [(), (True,)])
def test_initialize_state_matches_lazy_initialization(arguments):
    params = make_params(SHAPES, dtype=torch.bfloat16)
    fused, plain = make_optimizer(params, torch.bfloat16), make_optimizer(clone_params(params), torch.bfloat16)
    for p in params:
        fused.initialize_state(p, *arguments)
    assert_identical(get_master_weights(fused), clone_params(params, torch.float32))
    assert fused.get_unscaled_state(params[0], "exp_avg", skip_unscale=True) is fused.state[params[0]]["exp_avg"]
    assert_identical(take_snapshot(train(fused, 2)), take_snapshot(train(plain, 2)))


def test_state_format_and_ema_work_with_master_weights():
    params = make_params(SHAPES, dtype=torch.bfloat16)
    fused = train(FusedAdam(params, master_weights=True, state_format="int8", ema_decay=0.5), 3)
    before, resumed = (
        take_snapshot(fused),
        FusedAdam(clone_params(params), master_weights=True, state_format="int8", ema_decay=0.5),
    )
    with fused.use_ema():
        assert_identical(get_master_weights(fused), fused.ema_weights())
    assert_identical(take_snapshot(fused), before)
    resumed.load_state_dict(save_and_load(fused.state_dict()))
    assert_identical(take_snapshot(train(resumed, [3])), take_snapshot(train(fused, [3])))


def test_bad_input_changes_nothing():
    params = make_params(SHAPES, dtype=torch.bfloat16)
    for options in ({"exp_avg_dtype": torch.int8}, {"master_weight_dtype": torch.bfloat16}):
        with pytest.raises(RuntimeError, match=next(iter(options))):
            make_optimizer(params, **options)
    with pytest.raises(ValueError, match="either state_format"):
        make_optimizer(params, torch.bfloat16, state_format="int8")
    fused, p = train(make_optimizer(params, store_param_remainders=True), 1), params[1]
    before = take_snapshot(fused)
    for error_type, message, name, value in [
        (KeyError, "momentum", "momentum", torch.zeros(7)),
        (ValueError, "shape", "exp_avg", torch.zeros(1)),
        (TypeError, "dtype", "exp_avg", torch.zeros(7, dtype=torch.uint8)),
        (ValueError, "store_param_remainders", "master_param", torch.full((7,), 0.5)),
    ]:
        with pytest.raises(error_type, match=message):
            fused.set_scaled_state(p, name, value)
    set_grads(params, 0)
    fused.use_decoupled_grad, grads = True, [p.grad for p in params]
    params[0].decoupled_grad, params[1].decoupled_grad = torch.ones(SHAPES[0]), torch.ones(8)
    with pytest.raises(RuntimeError, match="size"):
        fused.step()
    assert_identical(take_snapshot(fused), before)
    assert all(p.grad is grad for p, grad in zip(params, grads, strict=True))


def _train_sharded():
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    mesh, full_params = DeviceMesh("cpu", [0, 1]), make_params(SHAPES, dtype=torch.bfloat16)

    def shard_tensor(tensor):
        return distribute_tensor(tensor.detach().clone(), mesh, [Shard(0)])

    def run_step(optimizer, seed):
        set_grads(full_params, seed)
        for p, source in zip(get_params(optimizer), full_params, strict=True):
            p.decoupled_grad = shard_tensor(source.grad.float())
        optimizer.step()

    for store_remainders in (False, True):
        options = {"use_decoupled_grad": True, "store_param_remainders": store_remainders}
        plain = train(make_optimizer(clone_params(full_params)), 3)
        first, second, third = (
            make_optimizer([shard_tensor(p).requires_grad_() for p in full_params], **options) for _ in range(3)
        )
        run_step(first, 0)
        run_step(first, 1)
        second.load_state_dict(first.state_dict())
        third.load_state_dict(first.state_dict() | {"state": {}})
        for source, loaded, manual in zip(*map(get_params, (first, second, third)), strict=True):
            loaded.detach().copy_(source.detach())
            manual.detach().copy_(source.detach())
            for name in first.state[source]:
                third.set_scaled_state(manual, name, first.get_unscaled_state(source, name))
        for optimizer in (first, second, third):
            run_step(optimizer, 2)
            assert_identical([tensor.full_tensor() for tensor in optimizer.fp32_weights()], plain.fp32_weights())


def test_sharded_parameters_match_one_process_and_resume():
    run_on_ranks(2, _train_sharded)
