"""Common Python idioms in a rule either match eager execution or raise an error that shows their line."""

import copy
import inspect
import math
import numbers
import re
import struct
import sys
from math import sqrt

import numpy as np
import pytest
import torch

import fused_optim as fo
import mta
from tests.support.assertions import assert_close
from tests.support.eager_optimizer import EagerOptimizer
from tests.support.training import clone_params, get_params, make_params, train

STATE_KINDS = {"m": "signed", "r": "row", "t": "tensor", "o": "optimizer"}
EXTERNAL_TENSOR = torch.ones(())


def compute_correction(beta, step):
    return max(math.sqrt(1 - beta**step), 0.4)


def call_nested_helper(beta, step):
    return compute_correction(beta, step) * sqrt(step)


class Helpers:
    @staticmethod
    def get_factor(value):
        return math.sqrt(value) if isinstance(value, numbers.Real) else 2


def recurse_forever(x):
    return recurse_forever(x)


def create_optimizer_class(function, state_kinds=STATE_KINDS):
    return type("Users", (fo.FusedOptimizer,), {"state_kinds": state_kinds, "rule": staticmethod(function)})


def create_class_from_body(body, directory, state_kinds=STATE_KINDS):
    """Writes `body` to a file in `directory`, so that errors can show its source lines."""
    lines = ["def rule(grad, param, state, *, lr=0.1, beta=0.9, count=2):", *body.split("; ")]
    (path := directory / "users.py").write_text("\n    ".join(lines) + "\n")
    namespace = globals() | {"np": np, "copy": copy}
    exec(compile(path.read_text(), path, "exec"), namespace)
    return create_optimizer_class(namespace["rule"], state_kinds)


def assert_matches_eager(optimizer_class, shapes=((5, 7), (2, 3, 4))):
    params = make_params(shapes)
    reference = EagerOptimizer(clone_params(params, torch.float64), optimizer_class)
    assert_close(get_params(train(optimizer_class(params), 3)), get_params(train(reference, 3)))


VALID_BODIES = [
    "return grad / math.sqrt(1 - beta**state.step) * math.log(state.step + 1, 2) * math.exp(-beta) * math.pi",
    "return grad * min(1, state.step / 2, 3 * beta) * max(grad.norm(), 5.5) * abs(-beta)",
    "return grad * call_nested_helper(beta, state.step)",
    "return grad * sum([min(state.step, k) for k in range(count + 1)])",
    "return grad / (grad.norm().item() + 1)",
    "size = grad.norm().item(); other = size; size *= 2; return grad * other",
    "size = grad.norm(); other = size; size *= 2; return grad * other",
    "size = math.sqrt(grad.norm()); other = size; size *= 2; return grad * other",
    "return np.float32(0.5) * grad * np.float64(3) + np.int64(2) * beta + np.sqrt(2)",
    "with torch.no_grad():;     return 2 * grad",
    "param.data.add_(grad.data, alpha=-lr)",
    "torch.add(state.m, grad, alpha=beta, out=state.m); return state.m",
    "torch.maximum(state.m, grad, out=state['m']); return state.m",
    "state['m'] = beta * state['m'] + grad; state['m'] *= 2; return state['m'] / state['step']",
    "old = state.m; state.m += grad; return old",
    "old = state.m; state.m = state.m + grad; return old",
    "old = state.m.clone(); state.m += grad; return old",
    "old = copy.deepcopy(state.m); state.m += grad; return old",
    "state.m, grad = grad, state.m; return grad",
    "grad.mul_(2); return grad + grad",
    "return grad * ((grad > 0) + (param > 0))",
    "return grad * ~((grad > 0) * (param > 0))",
    "mask = alias = grad > 0; mask &= param > 0; return grad * alias",
    "mask = (grad * param > 0).to(grad.dtype); mask.div_(mask.mean().clamp_(min=1e-3)); return grad * mask",
    "return torch.max(grad, param) + torch.min(grad) + grad.norm() / grad.numel() ** 0.5",
    "assert not grad.is_sparse and 0 <= beta < 1; return grad",
    "state.r += grad.abs().sum(-1, keepdim=True); state.t += state.r.mean(); return grad / state.r * state.t",
    "return torch.lerp(1e9 * param, grad, torch.ones_like(grad))",
    "return grad.clone().gt_(0) + (grad * param).gt_(0)",
    "return grad * (torch.zeros_like(grad > 0) + (param > 0) + torch.ones_like(grad > 0))",
    "mask = grad > 0; mask.copy_(param); return grad * mask + grad.type_as(mask) + param.to(mask.dtype)",
    "return grad * ((grad > 0).amax() + (param > 0).amax() + ((beta > 0) + (count > 0)))",
    "return grad * torch.where(grad > 0, count, 0).masked_fill(param > 0, 2.5)",
    "size = torch.full_like(grad.norm(), beta); other = size; size *= 2; return grad * other",
    "alias = copy.copy(grad); alias *= 2; return grad",
    "return grad * min(1, 0 / grad.norm().item() + math.nan) * max(2, grad.norm() * math.nan)",
    "return grad * (isinstance(beta, float) + 2 * isinstance(count, int) + 4 * isinstance(count + 1, float))",
    "return grad * (isinstance(grad, torch.Tensor) + 2 * torch.is_tensor(grad.sum()) + 4 * torch.is_tensor(beta))",
    "return grad * ((type(beta) is float) + 2 * hasattr(beta, 'item') + 4 * hasattr(grad, 'item'))",
    "return grad * Helpers.get_factor(beta) * Helpers.get_factor(grad)",
    "try:;     low, high = beta; except TypeError:;     low = beta; return grad * low",
    "return grad * (state.step % 2 + state.step // 2 + -state.step % count + math.floor(state.step * beta))",
    "return grad * math.cos(state.step) * math.log1p(beta) * round(state.step * 2.5) * int(10 * beta / 4)",
    "return grad / grad.std() + grad.var(-1, keepdim=True, correction=0) + grad.std(False)",
    "return grad * (grad > 1).any(-1, keepdim=True) + (grad > -9).all() + (grad > 0).count_nonzero() / 9",
    "unused = state.r + 1; return grad",
    "state.o += mta.sum_over_all(grad.norm()); return grad / state.o",
    "return grad / mta.sum_over_all((grad / mta.sum_over_all(grad.abs())).square()).sqrt()",
]


@pytest.mark.parametrize("body", VALID_BODIES)
def test_a_valid_body_matches_eager(body, tmp_path):
    assert_matches_eager(create_class_from_body(body, tmp_path))


def test_a_decorated_rule_with_a_closure_matches_eager():
    def compute_sqrt(x):
        return math.sqrt(x)

    @torch.no_grad()
    def rule(grad, param, state, *, lr=0.1, beta=0.9):
        return grad * math.sqrt(beta) * compute_sqrt(state.step)

    assert_matches_eager(create_optimizer_class(rule))


def test_a_rule_without_staticmethod_matches_eager():
    class WithoutStaticmethod(fo.FusedOptimizer):
        def rule(grad, param, state, *, lr=0.1):
            return 2 * grad

    assert_matches_eager(WithoutStaticmethod)


# The invalid line ends in "#".
INVALID_BODIES = {
    "if grad.norm() > 1: #;     grad = 2 * grad; return grad": "torch.where",
    "if state.step == 1: #;     grad = 2 * grad; return grad": "torch.where",
    "if state.o > 1: #;     grad = 2 * grad; return grad": "torch.where",
    "x = grad if lr > 0 else param #; return x": "torch.where",
    "x = grad > 0 and param > 0 #; return x": "torch.where",
    "x = torch.erf(grad) #; return x": "torch.erf",
    "x = grad.cumsum(0) #; return x": "cumsum",
    "x = torch.randn_like(grad) #; return x": "randn_like",
    "x = state.typo #; return x": "state.typo is not in state_kinds",
    "state['typo'] = grad #; return grad": "state.typo is not in state_kinds",
    "if len(state) == 0: #;     state.m = param; return grad": "always exists",
    "if not state: #;     state.m = param; return grad": "always exists",
    "if 'm' not in state: #;     state.m = param; return grad": "always exists",
    "x = grad * gamma #; return x": "NameError.*gamma",
    "state.step += 1 #; return grad": "counts state.step",
    "state.step.add_(1) #; return grad": "in place",
    "beta.mul_(2) #; return grad": "in place",
    "x = state.step & 1 #; return grad * x": "comparisons",
    "try:;     x = float(beta) #; except TypeError:;     x = 1; return grad * x": "Python float",
    "x = {2: 0.5}.get(count, 1) #; return grad * x": "key of a dict",
    "x = float(state.step) #; return grad * x": "Python float",
    "x = np.sqrt(beta) #; return grad * x": "ufunc",
    "x = math.erf(beta) #; return grad * x": "Python float",
    "x = math.sqrt(grad) #; return x": "single numbers",
    "x = max(grad, 0) #; return x": "single numbers",
    "x = grad.item() #; return grad": "one number",
    "x = grad.view(-1) #; return grad": "keepdim",
    "x = grad.size(9) #; return grad": "out of range",
    "x = grad if grad.size(0) > 1 else param #; return x": "torch.where",
    "x = param.grad #; return x": "first argument",
    "x = grad[0] #; return x": "indexing",
    "grad[grad > 0] = 0 #; return grad": "indexing",
    "x = grad @ param #; return x": "matrix product",
    "x = grad.double() #; return x": "double",
    "x = grad * EXTERNAL_TENSOR #; return x": "from outside",
    "x = EXTERNAL_TENSOR * grad #; return x": "from outside",
    "EXTERNAL_TENSOR.add_(grad) #; return grad": "from outside",
    "torch.add(grad, 1, out=EXTERNAL_TENSOR) #; return grad": "from outside",
    "x = torch.tensor(beta) #; return grad * x": "not supported|Python float",
    "x = grad * None #; return x": "not None",
    "x = grad * 1j #; return x": "a tensor or a number",
    "x = grad.add(None) #; return x": "Error",
    "param.data = param - grad #": "copy_",
    "state.m.copy(grad) #; return grad": "copy_",
    "state.r = grad #; return grad": "wrong shape",
    "state.t += grad #; return grad": "wrong shape",
    "state.o += grad.sum() #; return grad": "wrong shape",
    "state.r.fill_(grad) #; return grad": "wrong shape",
    "x = torch.full_like(state.r, grad) #; return grad * x": "wrong shape",
    "torch.add(grad, 1, out=state.r) #; return grad": "wrong shape",
    "x = grad.sum((-1, -1), keepdim=True) #; return grad * x": "dim must be",
    "x = grad.mean(-1) #; return grad * x": "keepdim",
    "x = grad.max(-1, keepdim=True) #; return grad * x": "amax",
    "x = grad.norm(3) #; return grad * x": "p=1, 2 or inf",
    "mta.report_nonfinite(grad) #; return grad": "skip_nonfinite",
    "kept = rule.__dict__.setdefault('kept', grad); return grad - kept #": "earlier call",
    "if grad.dim() >= 2:;     grad /= mta.sum_over_all(param) #; return grad / mta.sum_over_all(grad)": "same calls",
    "raise ValueError('user-defined error') #": "user-defined error",
    "x = recurse_forever(grad) #; return x": "RecursionError",
    "for _ in range(10**12): grad = grad + 1 #; return grad": "operations at most",
    "for _ in range(200): grad = grad**beta #; return grad": "operations at most",
    "while beta > 0: beta = beta + 1 #; return grad": "operations at most",
}
# These errors need `sys.settrace`, which a debugger or a coverage tool may be using.
TRACE_HOOK_BODIES = {
    "if beta > 0:;     return grad.norm() #; return grad": "a value per element",
    "x = 1; return grad, x #": "a value per element",
    "state.m.add_(grad) #": "either return",
    "param -= grad; return grad #": "either return",
    "while True: x = 1 #; return grad": "never to end",
    "x = sum(1 for _ in range(10**12)) #; return grad": "never to end",
}


@pytest.mark.parametrize(("body", "message"), (INVALID_BODIES | TRACE_HOOK_BODIES).items())
def test_an_invalid_body_raises_at_construction_with_its_line(body, message, tmp_path):
    if body in TRACE_HOOK_BODIES and sys.gettrace():
        pytest.skip("sys.settrace is in use")
    optimizer_class, hook = create_class_from_body(body, tmp_path), sys.gettrace()
    with pytest.raises(mta.RuleError, match=message) as caught:
        optimizer_class(make_params([3]))
    ((line_number, line),) = [
        (line_number, line) for line_number, line in enumerate(body.split("; "), 2) if line.endswith("#")
    ]
    assert re.search(rf'users.py", line {line_number}\b.*\n    {re.escape(line.strip())}', str(caught.value))
    assert sys.gettrace() is hook


def test_two_global_sums_that_are_equal_only_for_vectors_match_eager():
    def rule(grad, param, state, *, lr=0.01):
        doubled = 2 * grad if grad.dim() >= 2 else grad
        return grad * mta.sum_over_all(grad) + mta.sum_over_all(doubled)

    assert_matches_eager(create_optimizer_class(rule), [(5, 7), (3,)])


def test_global_state_cannot_depend_on_the_tensor_rank(tmp_path):
    with pytest.raises(mta.RuleError, match=r"(?s)outside any `if`.*users.py"):
        create_class_from_body("if grad.dim() >= 2:;     state.o += 1; return grad * state.o", tmp_path)(
            make_params([3])
        )


def test_groups_must_have_the_same_global_sums():
    def rule(grad, param, state, *, twice=False):
        grad = grad / mta.sum_over_all(param) if twice else grad
        return grad / mta.sum_over_all(grad)

    one, other = make_params([3, 3])
    with pytest.raises(mta.RuleError, match="same calls of sum_over_all"):
        train(create_optimizer_class(rule)([{"params": [one]}, {"params": [other], "twice": True}]), 1)


@pytest.mark.parametrize(
    "rule",
    [
        lambda self, grad, param, state: grad,
        lambda self, grad, param: grad,
        lambda param, grad, state: grad,
        lambda grad, param: grad,
        lambda grad, param, lr=0.1: grad,
        lambda grad, param, state, lr=0.1: grad,
        lambda grad, param, state, **settings: grad,
        lambda grad, param, state, *, max_grad_norm=1: grad,
        lambda grad, param, state, *, fused=False: grad,
        lambda grad, param, state, *, maximize=False: -grad if maximize else grad,
    ],
)
def test_an_invalid_signature_raises(rule):
    with pytest.raises(mta.RuleError, match=re.escape(inspect.getsource(rule).strip())):
        create_optimizer_class(rule)(make_params([3]))


@pytest.mark.parametrize(
    "state_kinds",
    [
        ["m"],
        {"m": "moment"},
        {"m": None},
        {"step": "tensor"},
        {"a; exit(1)": "signed"},
        {1: "signed"},
        {"m": "signed", "m_int8": "signed"},
        {"m": fo.StateKind("signed", initial="typo")},
        {"m": fo.StateKind("signed", initial=None)},
        *({name: "optimizer"} for name in ("lr", "weight_decay", "grad_norm", "loss_scale", "paged")),
    ],
    ids=str,
)
def test_invalid_state_kinds_raise(state_kinds):
    with pytest.raises((TypeError, ValueError), match=r"Users\.state_kinds"):
        create_optimizer_class(lambda grad, param, state: grad, state_kinds)(make_params([3]))


@pytest.mark.parametrize("settings", [{"typo": 1}, {"beta": "0.9"}, {"beta": (1, 2)}, {"beta": 1j}, {"beta": {}}])
def test_invalid_settings_raise(settings, tmp_path):
    with pytest.raises(TypeError, match=next(iter(settings))):
        create_class_from_body("return beta * grad", tmp_path)(make_params([3]), **settings)


@pytest.mark.parametrize(
    ("body", "state_count", "message"),
    [
        ("return sum(state[f'm{i}'].add_(grad) for i in range(15))", 15, "arrays"),
        ("for _ in range(100): grad = grad - grad.amax(); return grad", 0, "passes"),
        ("return sum(grad * (beta + i) for i in range(300))", 0, "too many"),
    ],
)
def test_a_rule_above_the_size_limits_raises(body, state_count, message, tmp_path):
    with pytest.raises(mta.RuleError, match=rf"(?s){message}.*def rule"):
        create_class_from_body(body, tmp_path, {f"m{i}": "signed" for i in range(state_count)})(make_params([3]))


@pytest.mark.parametrize(
    ("body", "state_count"),
    [
        ("return sum(state[f'm{i}'].add_(grad * i) for i in range(14)) / 100", 14),
        ("for _ in range(330): grad = (grad - 0.01).abs(); return grad", 0),
        ("return grad * sum((grad + i).sum() + (grad + i).amax() for i in range(11)) / 1000", 0),
    ],
)
def test_a_rule_near_the_size_limits_matches_eager(body, state_count, tmp_path):
    assert_matches_eager(create_class_from_body(body, tmp_path, {f"m{i}": "signed" for i in range(state_count)}))


def test_a_nan_payload_is_not_read_as_an_address(device):
    (nan_with_payload,) = struct.unpack("d", struct.pack("Q", 0xFFFA_0000_0000_0008))
    params = make_params([3], device)
    train(
        create_optimizer_class(lambda grad, param, state, *, factor=1.0: grad * factor)(
            params, factor=nan_with_payload
        ),
        1,
    )
    assert params[0].isnan().all()
