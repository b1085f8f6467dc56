"""Random rules with every state kind and reduction match their eager execution.

The functions are smooth and bounded, so any difference is a fault in the scheduling or the storage of the passes.
"""

import contextlib
import random

import pytest
import torch

import fused_optim as fo
import mta
from tests.support.assertions import assert_close
from tests.support.eager_optimizer import EagerOptimizer
from tests.support.training import clone_params, get_params, make_params, train

STATE_KINDS = {"m": "signed", "w": "weight", "r": "row", "c": "column", "t": "tensor", "o": "optimizer"}
SHAPES = [(7, 19), (11,), (2, 3, 5), (1, 4), (67, 131)]
# By granularity: the leaf expressions that have it, and the reductions from elementwise values to it.
LEAVES = {
    "o": ["state.o", "beta * state.o"],
    "t": ["state.t", "state.o / state.step"],
    "r": ["state.r"],
    "c": ["state.c"],
    "m": ["grad", "param", "state.m", "state.w"],
}
REDUCTIONS = {
    "o": ["mta.sum_over_all({0}) / 1e4", "mta.sum_over_all(({0}).mean()) / 4", "mta.sum_over_all(({0}) ** 2) / 1e4"],
    "t": ["({0}).mean()", "({0}).amax()", "({0}).amin()", "({0}).norm() / 50", "(beta * {0}).abs().amax()"],
    "r": ["({0}).mean(-1, keepdim=True)", "({0}).amax(-1, keepdim=True)"],
    "c": ["({0}).mean(-2, keepdim=True)", "({0}).amin(-2, keepdim=True)"],
}
FACTORED_REDUCTIONS = ["({r}).mean()", "({c}).amax()", "(({r}) - ({r}).mean(-2, keepdim=True)).norm() / 8"]
BINARY_OPS = ["({0} + {1}) / 2", "({0} * {1}).tanh()", "torch.maximum({0}, {1})", "{0} / (1 + ({1}) ** 2)"]
BROADCASTABLE = {"o": "o", "t": "ot", "r": "otr", "c": "otc", "m": "otrcm"}


def generate_expression(rng, granularity, depth, granularities):
    """Returns an expression of exactly `granularity`, whose subexpressions have one of `granularities`."""
    if depth == 0:
        return rng.choice(LEAVES[granularity])
    if granularity != "m" and granularity in granularities and rng.random() < 0.6:
        if granularity == "t" and "r" in granularities and rng.random() < 0.3:
            lines = {each: generate_expression(rng, each, depth - 1, granularities) for each in "rc"}
            return rng.choice(FACTORED_REDUCTIONS).format(**lines)
        return rng.choice(REDUCTIONS[granularity]).format(
            f"({generate_expression(rng, 'm', depth - 1, granularities)})"
        )
    other = rng.choice([each for each in BROADCASTABLE[granularity] if each in granularities] or [granularity])
    return rng.choice(BINARY_OPS).format(
        *(f"({generate_expression(rng, each, depth - 1, granularities)})" for each in (granularity, other))
    )


def generate_statement(rng, granularities):
    name = rng.choice(granularities + "w")
    value = generate_expression(rng, name.replace("w", "m"), rng.randint(1, 3), granularities)
    return rng.choice([f"state.{name} = 0.9 * ({value})", f"state.{name}.lerp_({value}, 0.5)"])


def generate_source(seed):
    """Returns a rule whose vector and matrix branches differ, but which has the same global sums for both."""
    rng = random.Random(seed)
    lines = [generate_statement(rng, "otm"), "if grad.dim() >= 2:"]
    lines += [f"    {generate_statement(rng, 'trcm')}" for _ in range(2)]
    lines += ["else:", f"    {generate_statement(rng, 'tm')}"]
    lines += [generate_statement(rng, "otm")]
    direction = generate_expression(rng, "m", 3, "otm")
    lines += [rng.choice([f"return {direction}", f"param -= lr * ({direction})"])]
    return "\n    ".join(["def rule(grad, param, state, *, lr=0.1, beta=0.8):", *lines])


def check_random_rule(seed, device):
    namespace = {"torch": torch, "mta": mta}
    exec(generate_source(seed), namespace)
    optimizer_class = type(
        "Random", (fo.FusedOptimizer,), {"state_kinds": STATE_KINDS, "rule": staticmethod(namespace["rule"])}
    )
    params, settings = make_params(SHAPES, device), {"max_grad_norm": 50.0 if seed % 2 else None, "weight_decay": 0.1}
    reference = train(EagerOptimizer(clone_params(params, torch.float64, "cpu"), optimizer_class, **settings), 3)
    optimizer = train(optimizer_class(params, **settings), 3)
    assert_close(params, get_params(reference), atol=1e-5)
    for param, expected in zip(params, reference.state.values(), strict=True):
        actual = optimizer.param_groups[0] | optimizer.state[param]
        keys = [name for name in STATE_KINDS if name in actual]
        assert_close([actual[name] for name in keys], [expected[name] for name in keys], atol=1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_random_rule_matches_eager_on_the_cpu(seed):
    check_random_rule(seed, "cpu")


@pytest.mark.parametrize("seed", range(100, 103))
def test_random_rule_matches_eager_on_cuda(seed, cuda_device):
    check_random_rule(seed, "cuda")


# These statements keep small dyadic numbers exact, so comparisons and truncations agree between fp32 and fp64.
TYPED_VARIABLES = {"a": "grad.clone()", "b": "grad > 0", "c": "param < 1", "d": "2 * (param > 0)", "e": "param.clone()"}
TYPED_STATEMENTS = [
    *(f"{{0}}.{name}_({{scalar_or_tensor}})" for name in ("gt", "le", "eq", "ne", "add", "mul", "sub", "clamp_min")),
    *(f"{{0}}.{name}_({{1}})" for name in ("copy", "logical_and", "logical_or", "logical_xor")),
    *(f"{{0}}.{name}_()" for name in ("zero", "logical_not", "sign", "neg", "abs", "floor")),
    *(f"{{0}} {operator}= {{scalar_or_tensor}}" for operator in "+-*"),
    *(f"{{0}} = {{1}} {operator} {{scalar_or_tensor}}" for operator in ("+", "*", "-", ">", "!=")),
    *(f"{{0}} = torch.{name}_like({{1}})" for name in ("zeros", "ones")),
    *(f"{{0}} = {{1}}.{name}()" for name in ("clone", "float", "bool", "long", "detach")),
    *(f"{{0}} = {{2}} + {{1}}.{name}()" for name in ("amax", "amin", "any", "all")),
    *(f"torch.{name}({{1}}, {{2}}, out={{0}})" for name in ("gt", "add", "mul", "maximum", "logical_or")),
    "{0}.fill_({scalar})",
    "{0}.masked_fill_({1} > 0, {scalar})",
    "{0} = {1}.masked_fill({2} > 0, {scalar})",
    "{0} = torch.full_like({1}, {scalar})",
    "{0} = torch.where({1} > 0, {2}, {scalar_or_tensor})",
    "{0} = torch.minimum({1}, {2})",
    "{0} = {1}.type_as({2})",
    "{0} = {1}.to({2}.dtype)",
    "{0} = {1} % 2",
    "{0} = {1}",
]


def generate_typed_source(seed, grad, param):
    """Returns a rule of in-place operations on bool, integer and float tensors, all of which eager torch accepts."""
    rng, lines = random.Random(seed), [f"{name} = {value}" for name, value in TYPED_VARIABLES.items()]
    namespace = {"torch": torch, "grad": grad, "param": param, "count": 2, "half": 0.5}
    exec("\n".join(lines), namespace)
    while len(lines) < 20:
        scalar = rng.choice(["True", "2", "-1.5", "count", "half"])
        operand = rng.choice([scalar, *TYPED_VARIABLES])
        names = rng.choices(list(TYPED_VARIABLES), k=3)
        line = rng.choice(TYPED_STATEMENTS).format(*names, scalar=scalar, scalar_or_tensor=operand)
        with contextlib.suppress(RuntimeError, TypeError):
            exec(line, namespace)
            lines.append(line)
    lines += [f"assert {name}.dtype == {namespace[name].dtype}" for name in TYPED_VARIABLES]
    lines += ["return 1.0 * a + 3.0 * b + 5.0 * c + 7.0 * d + 11.0 * e"]
    return "\n    ".join(["def rule(grad, param, state, *, count=2, half=0.5):", *lines])


@pytest.mark.parametrize("seed", range(40))
def test_random_in_place_and_mask_arithmetic_matches_eager(seed):
    grad, param = torch.cartesian_prod(*2 * [torch.arange(-2, 2.5, 0.5)]).T.contiguous()
    namespace = {"torch": torch}
    exec(source := generate_typed_source(seed, grad, param), namespace)
    expected = param - namespace["rule"](grad, param, None)
    weight = param.clone()
    weight.grad = grad
    type("Random", (fo.FusedOptimizer,), {"rule": staticmethod(namespace["rule"])})([weight], lr=1.0).step()
    assert torch.equal(weight, expected), source
