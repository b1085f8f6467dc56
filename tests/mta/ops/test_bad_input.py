"""Invalid input raises an error that names it, before anything is written."""

import copy

import pytest
import torch

import fused_optim as fo
from mta import multi_tensor_applier as apply
from mta import ops, quantized_zeros, set_instruction_set
from tests.support.assertions import assert_identical
from tests.support.training import make_overflow_flag, make_params, set_grads, take_snapshot, train

ADAM_ARGUMENTS = (1e-2, 0.9, 0.99, 1e-8, 1, 1, 1, 0.1)


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Opaque(args[0].shape)


def make_freed_tensor(offset=0, nbytes=0):
    tensor = torch.ones(6 + offset)[offset:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(
    ("make_value", "message"),
    [
        (lambda: torch.ones(6).double(), "float64"),
        (lambda: torch.ones(6).long(), "int64"),
        (lambda: torch.ones(6).bool(), "bool"),
        (lambda: torch.ones(6).cfloat(), "complex64"),
        (lambda: torch.ones(7), "7 elements"),
        (lambda: torch.ones(6).to_sparse(), "sparse"),
        (lambda: torch.ones(6, device="meta"), "meta"),
        (lambda: torch.ones(1).expand(6), "overlaps itself"),
        (lambda: torch.ones(6).as_strided((2, 3), (1, 1)), "overlaps itself"),
        (lambda: Opaque((6,)), "Opaque"),
        (lambda: torch._efficientzerotensor(6), "memory|storage"),
        (make_freed_tensor, "freed"),
        (lambda: make_freed_tensor(100), "freed"),
        (lambda: make_freed_tensor(2, nbytes=28), "cut to 28 bytes"),
        (lambda: None, "NoneType"),
        (lambda: [1.0] * 6, "list"),
    ],
)
def test_op_error_names_the_invalid_tensor(make_value, message):
    tensor_lists = [[torch.ones(6), torch.ones(6)] for _ in range(4)]
    tensor_lists[2][1] = make_value()
    with pytest.raises((TypeError, ValueError), match=rf"tensor_lists\[2\]\[1\].*({message})"):
        apply(ops.multi_tensor_adam, make_overflow_flag("cpu"), tensor_lists, *ADAM_ARGUMENTS)
    assert all(tensors[0].eq(1).all() for tensors in tensor_lists)


def test_op_rejects_invalid_lists_and_scalars():
    g, p, m, v = ([torch.ones(8)] for _ in range(4))
    for tensor_lists, arguments, message in (
        ([g, p, m], ADAM_ARGUMENTS, "expected 4 tensor lists, got 3"),
        ([], ADAM_ARGUMENTS, "expected 4"),
        ([g, p, m, []], ADAM_ARGUMENTS, r"tensor_lists\[3\] has 0 tensors"),
        ([g, p, m, v[0]], ADAM_ARGUMENTS, r"tensor_lists\[3\] is a Tensor"),
        ([g, p, m, m], ADAM_ARGUMENTS, "shares memory"),
        (
            [2 * g, 2 * p, [*m, m[0] + 0], [*v, v[0] + 0]],
            ADAM_ARGUMENTS,
            r"tensor_lists\[1\]\[1\] shares memory with tensor_lists\[1\]\[0\]",
        ),
        ([[p[0][1:]], [p[0][:-1]], [m[0][1:]], [v[0][1:]]], ADAM_ARGUMENTS, "shares memory"),
        ([g, p, m, v], ("0.1", *ADAM_ARGUMENTS[1:]), "lr must be a number"),
        ([g, p, m, v], (torch.ones(2), *ADAM_ARGUMENTS[1:]), "lr must hold 1"),
        ([g, p, m, v], (0.1, 1.0, *ADAM_ARGUMENTS[2:]), "beta1"),
        ([g, p, m, v], (*ADAM_ARGUMENTS[:4], 0, *ADAM_ARGUMENTS[5:]), "step"),
        ([g, p, m, v], (*ADAM_ARGUMENTS[:5], 2, *ADAM_ARGUMENTS[6:]), "mode"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            apply(ops.multi_tensor_adam, None, tensor_lists, *arguments)
    for buffer in (torch.zeros(1), torch.zeros(0, dtype=torch.int32), 0):
        with pytest.raises(TypeError, match="overflow buffer"):
            apply(ops.multi_tensor_scale, buffer, [g, p], 2.0)
    codes, scales = quantized_zeros(torch.ones(100))
    with pytest.raises(ValueError, match=r"tensor_lists\[2\]\[0\] has 3 elements.* calls for 4"):
        apply(ops.multi_tensor_quantize, None, [[torch.ones(100)], [codes], [scales[:3]]])
    with pytest.raises(ValueError, match="this processor has: baseline"):
        set_instruction_set("mmx")
    assert all(tensors[0].eq(1).all() for tensors in (g, p, m, v))


def make_setter(name, make_value):
    def corrupt(p, state):
        if name in ("grad", "data"):
            setattr(p if name == "grad" else p.grad, name, make_value(p))
        else:
            state[name] = make_value(p)

    return corrupt


def convert_to_fp64(p, state):
    p.data, p.grad = p.data.double(), None
    p.grad = torch.ones_like(p)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (make_setter("grad", lambda p: torch.ones(6).to_sparse()), "grad has layout torch.sparse_coo"),
        (make_setter("grad", lambda p: make_freed_tensor()), "grad.*freed"),
        (make_setter("exp_avg", lambda p: make_freed_tensor(nbytes=20)), "exp_avg.*cut to 20 bytes"),
        (make_setter("data", lambda p: torch.ones(2, 3)), r"grad has shape.*\[2, 3\]"),
        (make_setter("exp_avg", lambda p: torch.ones(5)), r"exp_avg.*\(5,\)"),
        (make_setter("exp_avg", lambda p: torch.ones(6).long()), "exp_avg.*int64"),
        (make_setter("exp_avg", lambda p: "six"), "exp_avg.*str"),
        (make_setter("exp_avg_sq", lambda p: make_freed_tensor(3)), "exp_avg_sq.*freed"),
        (make_setter("step", lambda p: torch.ones(2)), "step.*2 elements"),
        (convert_to_fp64, "float64"),
    ],
)
def test_step_error_names_the_invalid_parameter(corrupt, message):
    first, second = make_params([6, 6])
    optimizer = train(fo.FusedAdamW([{"params": [first]}, {"params": [second]}]), 1)
    before = copy.deepcopy([first.data, optimizer.state[first]])
    corrupt(second, optimizer.state[second])
    with pytest.raises((TypeError, ValueError), match=rf"param_groups\[1\]\['params'\]\[0\].*{message}"):
        optimizer.step()
    assert_identical([first.data, optimizer.state[first]], before)


def test_failed_first_step_creates_no_state():
    params = make_params([6, 6])
    optimizer = fo.FusedAdamW(params)
    params[0].grad, params[1].grad = torch.ones(6), torch.ones(6).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_overlapping_parameters_raise():
    (p,) = make_params([8])
    with pytest.raises(ValueError, match="one tensor at 0 and at 1"):
        fo.FusedAdamW([p, p])
    for params, message in (
        ([p, p.data[4:]], "shares memory"),
        ([torch.ones(1).expand(4)], "overlaps itself"),
    ):
        set_grads(params, 0)
        with pytest.raises(ValueError, match=message):
            fo.FusedAdamW(params).step()


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"lr": "1e-3"},
        {"lr": None},
        {"lr": torch.ones(2)},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1},
        {"weight_decay": -1},
        {"state_format": "int2"},
        {"state_format": "int4", "block_wise": False},
        {"state_format": ("int8",)},
        {"state_format": "fp32>(); evil("},
        {"min_quantized_size": -1},
        {"master_weights": True, "stochastic_rounding": True},
        {"max_grad_norm": 0},
        {"percentile_clipping": 101},
        {"max_unorm": -1},
        {"sharded_over": "everyone"},
    ],
    ids=str,
)
def test_invalid_options_raise_in_the_constructor_and_in_a_group(options):
    first, second = make_params([6, 6])
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fo.FusedAdamW([first], **options)
    optimizer = fo.FusedAdamW([first])
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        optimizer.add_param_group({"params": [second], **options})
    assert len(optimizer.param_groups) == 1


def test_unknown_options_and_unknown_parameters_raise():
    params = make_params([6])
    optimizer = train(fo.FusedAdamW(params, fused=True, foreach=False), 1)
    before = take_snapshot(optimizer)
    for call, message in (
        (lambda: fo.FusedAdamW(params, state_fromat="int8"), "state_fromat"),
        (lambda: fo.FusedAdamW(params, differentiable=True), "differentiable"),
        (lambda: optimizer.override(params, momentum=0.9), "momentum"),
        (lambda: optimizer.override(params, lr=-1), "lr"),
        (lambda: optimizer.override(torch.ones(6), lr=1), "not a parameter"),
        (lambda: optimizer.moments(torch.ones(6)), "not a parameter"),
        (lambda: optimizer.load_fp32_weights([torch.ones(5)]), "shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_identical(take_snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"][0]["overrides"] == "[]"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", None),
        ("eps", None),
        ("betas", (1.0, 0.9)),
        ("max_grad_norm", -1.0),
        ("max_grad_norm", 0),
        ("max_grad_norm", torch.nan),
    ],
)
def test_invalid_setting_assigned_later_raises_at_step(device, key, value):
    optimizer = train(fo.FusedAdamW(make_params([6], device)), 1)
    before = take_snapshot(optimizer)
    (vars(optimizer) if key == "max_grad_norm" else optimizer.param_groups[0])[key] = value
    with pytest.raises((TypeError, ValueError), match=key):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), before)
