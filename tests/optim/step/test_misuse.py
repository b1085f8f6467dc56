"""Seeded random misuse of the public API: each call succeeds, or raises without having written anything."""

import copy
import inspect
import math
import random

import pytest
import torch

import fused_optim as fo
from mta import ops, quantized_zeros
from tests.support.assertions import assert_identical
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import get_params, make_overflow_flag, make_params, set_grads, train

# A KeyError, AttributeError or IndexError would be unintended, and its message would not identify the argument.
EXPECTED_ERRORS = (TypeError, ValueError, RuntimeError)


def create_unusual_tensor(rng, like, device):
    base = torch.randn(like.shape if torch.is_tensor(like) else (), device=device)
    flat = base.reshape(-1)
    return rng.choice(
        [
            lambda: base.to(
                rng.choice([torch.float64, torch.int8, torch.uint8, torch.int32, torch.bool, torch.complex64])
            ),
            lambda: flat[1:].clone(),
            lambda: torch.cat([flat, flat]),
            lambda: flat[:0],
            lambda: flat.reshape(1, -1, 1),
            lambda: flat.new_ones(()).expand(base.shape),
            lambda: torch.stack([base, base], -1)[..., 1],
            lambda: base.to_sparse(),
            lambda: base.to("meta"),
            lambda: base * math.nan,
            lambda: torch._neg_view(base),
            lambda: torch.frombuffer(bytearray(4 * len(flat) + 5), dtype=torch.float32, offset=1)[1:],
        ]
    )()


def create_unusual_value(rng, like, device):
    if rng.random() < 0.6:
        return create_unusual_tensor(rng, like, device)
    return rng.choice([None, -1, 0, 2**70, 1e308, math.nan, math.inf, "1", [], (1, 2), {}, True, 0.5, 1j])


def clone_dense_tensors(value):
    if isinstance(value, dict):
        return {key: clone_dense_tensors(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [clone_dense_tensors(each) for each in value]
    is_readable = torch.is_tensor(value) and not value.is_sparse and not value.is_meta
    return value.detach().resolve_neg().clone() if is_readable else None


def check_succeeds_or_writes_nothing(call, get_tensors):
    before = clone_dense_tensors(get_tensors())
    try:
        call()
    except EXPECTED_ERRORS:
        assert_identical(clone_dense_tensors(get_tensors()), before)
        return False
    return True


NAMES_BY_LIST_COUNT = {
    1: "l2norm l2norm_mp unscale_l2norm",
    2: "scale scale_tensor l2norm_scale lamb_stage2_cuda",
    3: "axpby lion adagrad novograd sgd",
    4: "adam adam_capturable lamb",
    5: "lamb_mp adam_capturable_master lamb_stage1_cuda",
}
LIST_COUNTS = {name: count for count, names in NAMES_BY_LIST_COUNT.items() for name in names.split()}


def create_valid_arguments(name, device):
    shapes = [(3, 100), (1,)]

    def create_float_lists(count):
        return [[torch.rand(shape, device=device) for shape in shapes] for _ in range(count)]

    (m, m_scales), (v, v_scales) = (
        map(list, zip(*(quantized_zeros(x, positive=sign) for x in create_float_lists(1)[0]), strict=True))
        for sign in (False, True)
    )
    tensor_lists = {
        "adam_quantized": [*create_float_lists(2), m, v, m_scales, v_scales],
        "lion_quantized": [*create_float_lists(2), m, m_scales],
        "quantize": [*create_float_lists(1), m, m_scales],
        "dequantize": [m, m_scales, *create_float_lists(1)],
    }.get(name) or create_float_lists(LIST_COUNTS[name])

    def create_argument(key):
        if key.startswith("per_tensor_") or key == "grad_norms":
            return torch.ones(2, device=device)
        if key.startswith("beta"):
            return 0.5
        return 0 if key == "positive" else 1

    return [
        0,
        make_overflow_flag(device),
        tensor_lists,
        *map(create_argument, list(inspect.signature(getattr(ops, f"multi_tensor_{name}")).parameters)[3:]),
    ]


@pytest.mark.parametrize(
    "name", [name.removeprefix("multi_tensor_") for name in ops.__all__ if name.startswith("multi_")]
)
def test_op_misuse_succeeds_or_writes_nothing(device, name):
    rng, op, outcomes = random.Random(name), getattr(ops, f"multi_tensor_{name}"), set()
    op(*create_valid_arguments(name, device))
    for _ in range(60):
        arguments = create_valid_arguments(name, device)
        tensor_lists = arguments[2]
        target = rng.choice([arguments, tensor_lists, rng.choice(tensor_lists), rng.choice(tensor_lists)])
        index = rng.randrange(len(target))
        target[index] = (
            rng.choice(rng.choice(tensor_lists))
            if rng.random() < 0.2
            else create_unusual_value(rng, target[index], device)
        )
        outcomes.add(check_succeeds_or_writes_nothing(lambda: op(*arguments), lambda: arguments))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_misuse_succeeds_or_writes_nothing(device, name):
    rng, outcomes = random.Random(name), set()
    for _ in range(80):
        options = {"state_format": "int8", "min_quantized_size": 9, "percentile_clipping": 50, "max_grad_norm": 1.0}
        optimizer = train(OPTIMIZERS[name](make_params([(3, 100), 2], device, torch.bfloat16), **options), 1)
        saved, p = copy.deepcopy(optimizer.state_dict()), rng.choice(get_params(optimizer))
        set_grads(get_params(optimizer), 1)
        value = create_unusual_value(rng, p, device)
        call, target = rng.choice(
            [
                (optimizer.step, optimizer.state[p]),
                (optimizer.step, optimizer.param_groups[0]),
                (lambda: optimizer.load_state_dict(saved), saved["state"][0]),
                (lambda: optimizer.load_state_dict(saved), saved["param_groups"][0]),
                (lambda: optimizer.load_fp32_weights([torch.ones(3, 100), value]), None),
                (lambda: fo.clip_grad_norm_(get_params(optimizer), value), None),
                (lambda: optimizer.override(p, lr=value), None),
            ]
        )
        params = get_params(optimizer)
        if target is not None:
            key = rng.choice(list(target))
            target[key] = create_unusual_value(rng, target[key], device)

        def get_tensors():
            return [params, [each.grad for each in params], [optimizer.state[each] for each in params]]

        outcomes.add(check_succeeds_or_writes_nothing(call, get_tensors))
    assert outcomes == {True, False}
