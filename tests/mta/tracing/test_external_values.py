"""A rule or a kernel sees the present values of globals, closure cells, attributes and items."""

import builtins
import functools
import itertools
import math
import random
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import fused_optim as fo
import mta
from mta.tracing import trace_cache

DEFINITIONS = """
SCALE, TABLE, ITEMS, KEY, step = 1.0, {"scale": 1.0}, [1.0], "scale", 0
CONFIG = SimpleNamespace(scale=1.0, step=0, nested=SimpleNamespace(scale=1.0))
ARRAY, TENSOR = np.ones(2), torch.ones(())
class Constants:
    scale = 1.0
    @classmethod
    def get_scale(cls):
        return cls.scale
    @property
    def inherited(self):
        return self.scale
INSTANCE = Constants()
def get_scale():
    return SCALE
def read_scale(config=CONFIG):
    return config.scale
def make_accessors(scale=1.0):
    def set_cell(value):
        nonlocal scale
        scale = value
    return lambda: scale, set_cell
get_cell, set_cell = make_accessors()
def import_scale():
    from users_config import scale
    return scale
bound = functools.partial(read_scale, CONFIG.nested)
"""
# Each expression is 1, and 3 after the statement.
CHANGES = {
    "SCALE": "SCALE = 3.0",
    "get_scale()": "SCALE = 3",
    "get_scale() + 0": "def get_scale(): return 3",
    "get_scale() * 1": "get_scale.__code__ = (lambda: 3).__code__",
    "get_cell()": "set_cell(3.0)",
    "sum(SCALE for _ in [0])": "SCALE = 3.0",
    "Constants.scale": "Constants.scale = 3.0",
    "Constants.get_scale()": "Constants.scale = 3.0",
    "INSTANCE.inherited": "INSTANCE.scale = 3.0",
    "CONFIG.nested.scale": "CONFIG.nested = SimpleNamespace(scale=3.0)",
    "getattr(CONFIG, 'scale')": "CONFIG.scale = 3.0",
    "read_scale()": "CONFIG.scale = 3.0",
    "bound()": "CONFIG.nested.scale = 3.0",
    "TABLE['scale']": "TABLE['scale'] = 3.0",
    "TABLE[KEY]": "TABLE['scale'] = 3.0",
    "TABLE.get('other', 1)": "TABLE['other'] = 3.0",
    "sum(ITEMS)": "ITEMS.append(2.0)",
    "ARRAY.mean()": "ARRAY[0] = 5",
    "TENSOR.item()": "TENSOR.fill_(3)",
    "users_config.scale": "users_config.scale = 3.0",
    "import_scale()": "users_config.scale = 3.0",
}


@pytest.fixture
def namespace(monkeypatch):
    module = ModuleType("users_config")
    module.scale = 1.0
    monkeypatch.setitem(sys.modules, "users_config", module)
    names = {"users_config": module, "SimpleNamespace": SimpleNamespace, "functools": functools}
    exec(DEFINITIONS, names := names | {"np": np, "torch": torch})
    return names


def create_class(rule):
    return type("Users", (fo.FusedOptimizer,), {"rule": staticmethod(rule)})


def create_optimizer(optimizer_class, **settings):
    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    return optimizer_class([weight], lr=1.0, **settings)


def measure_step(optimizer):
    weight = optimizer.param_groups[0]["params"][0].zero_()
    optimizer.step()
    return -weight.item()


def measure_call(kernel, *args):
    return mta.multi_tensor_applier(kernel, None, [[torch.ones(1)]], *args).item()


@pytest.mark.parametrize(("expression", "statement"), CHANGES.items())
def test_a_change_between_calls_retraces(expression, statement, namespace):
    optimizer = create_optimizer(create_class(eval(f"lambda grad, param, state: grad * ({expression})", namespace)))
    kernel = mta.kernel(eval(f"lambda x: (x * ({expression})).sum()", namespace))
    assert [measure_step(optimizer), measure_step(optimizer), measure_call(kernel)] == [1, 1, 1]
    exec(statement, namespace)
    assert [measure_step(optimizer), measure_call(kernel)] == [3, 3]


def test_a_change_of_an_unused_value_does_not_retrace(namespace):
    optimizer = create_optimizer(create_class(eval("lambda g, p, state: g * state.step * CONFIG.scale", namespace)))
    measure_step(optimizer)
    exec("step = CONFIG.step = 5; CONFIG.scale = float('1')", namespace)
    with mock.patch.object(trace_cache, "Tracer", side_effect=AssertionError):
        assert measure_step(optimizer) == 2


def test_a_new_optimizer_sees_a_value_that_has_no_guard(tmp_path):
    path = tmp_path / "scale.txt"
    optimizer_class = create_class(lambda grad, param, state: grad * int(path.read_text()))
    for scale in (1, 2, 3):
        path.write_text(str(scale))
        assert measure_step(create_optimizer(optimizer_class)) == scale


def test_an_attribute_of_a_constant_argument_is_guarded(namespace):
    kernel = mta.kernel(lambda x, *, config=namespace["INSTANCE"]: (x * config.scale).sum())
    config = namespace["Constants"]()
    assert measure_call(kernel, config) == 1
    config.scale = 3
    assert measure_call(kernel, config) == 3


def test_replaced_declarations_of_a_class_take_effect():
    optimizer_class = create_class(lambda grad, param, state: grad)
    optimizer = create_optimizer(optimizer_class)
    assert measure_step(optimizer) == 1
    optimizer_class.rule = staticmethod(lambda grad, param, state: 2 * grad)
    assert measure_step(optimizer) == 2
    optimizer_class.rule = staticmethod(lambda grad, param, state: grad + state.offset)
    for initial in (3, 4):
        optimizer_class.state_kinds = {"offset": fo.StateKind("signed", initial=initial)}
        assert measure_step(create_optimizer(optimizer_class)) == 1 + initial


@pytest.mark.parametrize("get_number", [random.Random(0).random, itertools.count().__next__])
def test_a_function_that_differs_between_runs_raises(get_number):
    with pytest.raises(mta.RuleError, match="two runs"):
        create_optimizer(create_class(lambda grad, param, state: grad * get_number()))
    with pytest.raises(mta.RuleError, match="two runs"):
        mta.kernel(lambda x: x.sum() * get_number())


def test_a_value_that_keeps_changing_warns_and_then_raises(namespace, monkeypatch):
    monkeypatch.setattr(trace_cache, "MAX_INVALIDATIONS", 25)
    optimizer = create_optimizer(create_class(eval("lambda grad, param, state: grad * (SCALE > 0)", namespace)))
    with pytest.warns(UserWarning, match="reads SCALE"):
        for namespace["SCALE"] in range(2, 27):
            assert measure_step(optimizer) == 1
    namespace["SCALE"] = 100
    with pytest.raises(mta.RuleError, match=r"reads SCALE.*26 times"):
        measure_step(optimizer)


class EndlessConfig:
    def __getattr__(self, name):
        return vars(self).setdefault(name, EndlessConfig())


@pytest.mark.parametrize("value", [list(range(20_000)), EndlessConfig()], ids=["list", "endless attributes"])
def test_too_many_external_values_raise(value):
    with pytest.raises(mta.RuleError, match="over 10,000 values"):
        mta.kernel(lambda x: x.sum() * bool(value))


def test_patched_functions_are_restored_after_an_error():
    originals = math.sqrt, torch.is_tensor, builtins.isinstance
    with pytest.raises(mta.RuleError, match="ZeroDivisionError"):
        mta.kernel(lambda x: math.sqrt(min(1, isinstance(x, float))) / (torch.is_tensor(x) - 1))
    assert originals == (math.sqrt, torch.is_tensor, builtins.isinstance)
    assert not {"min", "isinstance"} & globals().keys()


def test_a_change_of_a_settings_type_retraces():
    factors = {bool: 1, int: 2, float: 3, torch.Tensor: 4}
    optimizer = create_optimizer(
        create_class(lambda grad, param, state, *, clip=None: grad * factors.get(type(clip), 5))
    )
    for clip, expected in ((1, 2), (1.0, 3), (True, 1), (torch.tensor(1.0), 4), (None, 5)):
        optimizer.param_groups[0]["clip"] = clip
        assert measure_step(optimizer) == expected
