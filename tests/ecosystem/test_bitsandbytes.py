import inspect

import pytest
import torch

import fused_optim as fo
from fused_optim.compat.bitsandbytes import functional, optim
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.training import clone_params, get_params, make_params, save_and_load, train

bnb = pytest.importorskip("bitsandbytes")

FUSED_CLASSES = {
    "AdamW": fo.FusedAdamW,
    "Lion": fo.FusedLion,
    "SGD": fo.FusedSGD,
    "RMSprop": fo.FusedRMSprop,
    "Adagrad": fo.FusedAdagrad,
}


def test_every_class_has_the_upstream_signature():
    def get_positional_arguments(optimizer_class):
        return [
            (argument.name, argument.default)
            for argument in inspect.signature(optimizer_class).parameters.values()
            if argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]

    names = [name for name in dir(bnb.optim) if name[0].isupper() and name != "PytorchLARS"]
    assert len(names) > 30
    for name in names:
        assert get_positional_arguments(getattr(optim, name)) == get_positional_arguments(getattr(bnb.optim, name)), (
            name
        )


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(
    "name", [f"{family}{form}" for family in ("Adam", "AdamW", "Adagrad") for form in ("", "8bit", "32bit")]
)
def test_optim_bits_gives_the_upstream_or_the_requested_width(name, bits):
    def get_state_bits(module):
        try:
            optimizer = train(getattr(module, name)(make_params([4096]), optim_bits=bits), 1)
        except ValueError:
            return None
        return 8 * optimizer.state[get_params(optimizer)[0]]["state1"].itemsize

    upstream = get_state_bits(bnb.optim)
    assert get_state_bits(optim) in ([upstream] if upstream else [None, bits])


def iter_upstream_moments(optimizer, p):
    state = optimizer.state[p]
    for state_index in (1, 2):
        if f"absmax{state_index}" in state:
            yield bnb.functional.dequantize_blockwise(
                state[f"state{state_index}"],
                absmax=state[f"absmax{state_index}"],
                code=state[f"qmap{state_index}"],
                blocksize=256,
            )
        elif f"state{state_index}" in state:
            yield state[f"state{state_index}"]


@pytest.mark.parametrize(
    "name", [*(f"{family}{bits}bit" for family in FUSED_CLASSES for bits in (8, 32)), "Adam", "LAMB", "LARS"]
)
def test_checkpoints_load_in_both_directions(name):
    settings = {"lr": 0.01, "weight_decay": 0.1} | ({"momentum": 0.8} if name.startswith(("SGD", "LARS")) else {})
    settings |= {"max_unorm": 10.0} if name == "LAMB" else {}  # Only its CUDA kernel clips the bias-corrected update.
    family = name.removesuffix("8bit").removesuffix("32bit")

    def transfer_state(source, optimizer_class, **options):
        target = optimizer_class(clone_params(get_params(source)), **options)
        target.load_state_dict(save_and_load(source.state_dict()))
        return target

    def assert_next_step_agrees(first, second):
        before = clone_params(get_params(first))
        deltas = [
            [p - q for p, q in zip(get_params(train(optimizer, [9])), before, strict=True)]
            for optimizer in (first, second)
        ]
        assert compute_relative_error(*deltas) < 2e-3  # bitsandbytes applies weight decay at another point.

    for optimizer_class in (getattr(optim, name), *([FUSED_CLASSES[family]] if family in FUSED_CLASSES else [])):
        upstream = train(getattr(bnb.optim, name)(make_params([(70, 71), 9]), **settings), 5)
        fused = transfer_state(
            upstream, optimizer_class, **settings if optimizer_class.__name__ in optim.__all__ else {}
        )
        for p, q in zip(get_params(fused), get_params(upstream), strict=True):
            assert_close(fused.moments(p).values(), iter_upstream_moments(upstream, q), rtol=1e-6, atol=0)
        assert_next_step_agrees(fused, upstream)

    fused = train(getattr(optim, name)(make_params([(70, 71), 9]), **settings), 5)
    upstream = transfer_state(fused, getattr(bnb.optim, name), **settings)
    assert_close(
        fused.moments(get_params(fused)[0]).values(),
        iter_upstream_moments(upstream, get_params(upstream)[0]),
        rtol=1e-6,
        atol=0,
    )
    assert_next_step_agrees(fused, upstream)
    assert set(fused.state[get_params(fused)[0]]) == set(upstream.state[get_params(upstream)[0]])


@pytest.mark.parametrize(("name", "settings"), [("LAMB8bit", {}), ("LARS8bit", {"momentum": 0.9})])
def test_8_bit_lamb_and_lars_updates_match_upstream(name, settings):
    start = [1e-3 * torch.randn(5000), torch.ones(9)]
    fused, upstream = (
        train(getattr(module, name)(clone_params(start), lr=0.01, **settings), 3) for module in (optim, bnb.optim)
    )
    assert compute_relative_error(get_params(fused)[:1], get_params(upstream)[:1]) < 0.02
    upstream.load_state_dict(save_and_load(fused.state_dict()))
    assert compute_relative_error(*(get_params(train(optimizer, [3]))[:1] for optimizer in (fused, upstream))) < 0.02


@pytest.mark.parametrize(
    ("signed", "exponent_bits", "total_bits"), [(True, 7, 8), (False, 7, 8), (True, 5, 8), (True, 3, 4), (False, 3, 4)]
)
def test_dynamic_maps_match_upstream(signed, exponent_bits, total_bits):
    fused, upstream = (
        module.create_dynamic_map(signed, exponent_bits, total_bits) for module in (functional, bnb.functional)
    )
    assert_close([fused], [upstream], rtol=3e-7, atol=0)


def test_upstream_decodes_the_adapter_codes():
    codes, state = functional.quantize_blockwise(torch.randn(9000))
    assert_identical(
        functional.dequantize_blockwise(codes, state),
        bnb.functional.dequantize_blockwise(codes, absmax=state.absmax, code=state.code),
    )


def test_stable_embedding_keeps_fp32_state():
    embedding = bnb.nn.StableEmbedding(64, 128)
    try:
        assert train(optim.Adam8bit([embedding.weight]), 1).state[embedding.weight]["state1"].dtype == torch.float32
    finally:
        bnb.optim.GlobalOptimManager.get_instance().initialize()


@pytest.mark.parametrize("name", ["AdEMAMix8bit", "AdEMAMix32bit"])
def test_ademamix_checkpoints_load_in_both_directions(name):
    settings = {"lr": 0.01, "betas": (0.9, 0.999, 0.99), "t_alpha": 8, "t_beta3": 8}
    upstream, adapter = getattr(bnb.optim, name), getattr(optim, name)
    for source_class, target_class in ((upstream, adapter), (upstream, fo.FusedAdEMAMix), (adapter, upstream)):
        source = train(source_class(make_params([(64, 80), 9]), **settings), 5)
        target, before = target_class(clone_params(get_params(source)), **settings), clone_params(get_params(source))
        target.load_state_dict(save_and_load(source.state_dict()))
        deltas = [
            [p - q for p, q in zip(get_params(train(optimizer, [9])), before, strict=True)]
            for optimizer in (source, target)
        ]
        assert compute_relative_error(*deltas) < 2e-3
