"""Rules and kernels that use the exact ndim, sizes, reductions over all dimensions but the first, and step inputs."""

import pytest
import torch

import fused_optim as fo
import mta
from tests.project.test_docs import extract_snippets
from tests.support.assertions import assert_close, assert_identical
from tests.support.eager_optimizer import EagerOptimizer
from tests.support.extension_build import ROOT
from tests.support.shape_rules import SelectiveAdam, Standardized
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

# The largest has several chunks per slice, and matrices that CUDA would reduce in patches.
SHAPES = [(), (5,), (7, 3), (3, 4, 5), (6, 5, 3, 3), (4, 7, 1, 1), (2, 9, 32, 128), (2, 3, 2, 3, 4)]
SPLAT_SHAPES = [(37,), (37, 1), (37, 3), (37, 15, 3), (37, 2, 2, 4)]


def create_class(rule, **attributes):
    return type("Users", (fo.FusedOptimizer,), {"rule": staticmethod(rule), **attributes})


def test_a_rule_on_exact_shapes_matches_eager(device):
    shapes = [shape for shape in SHAPES if device == "cpu" or len(shape) == 4]  # Each ndim has its own kernels.
    params = make_params(shapes, device)
    params[-2] = params[-2].detach().contiguous(memory_format=torch.channels_last)
    reference = train(EagerOptimizer(clone_params(params, torch.float64, "cpu"), Standardized), 4)
    optimizer = train(Standardized(params), 2)
    assert ["row_maximum" in optimizer.state[param] for param in params] == [len(shape) == 2 for shape in shapes]
    resumed = Standardized(params)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_close(get_params(train(resumed, range(2, 4))), get_params(reference), atol=1e-5)


@pytest.mark.parametrize(
    "expression",
    [
        "grad - grad.amax(tuple(range(1, len(list(grad.size())))), True) if len(grad.shape) > 3 else grad",
        "grad * (grad > 2).any(dim=list(range(1, grad.ndim)), keepdim=True) if grad.ndim >= 2 else grad",
        "grad / grad.norm(2, (1, 2, 3), keepdim=True) + grad.mean(3, True) if grad.ndim == 4 else grad",
        "grad + (rows := grad.sum(-1, True)).mean((1, 2, 3), True) * rows.size(3) if grad.ndim == 4 else grad",
        "grad + (grad.sum(-2, True) - grad.sum((1, 2, 3), True)).amax() if grad.ndim == 4 else grad",
        "grad - grad.mean(0, keepdim=True) if grad.ndim in (1, 2) else grad * grad.ndim",
        "grad * grad.sum(tuple(range(grad.ndim))) / 100 * isinstance(grad.ndim, int)",
    ],
)
def test_a_shape_expression_matches_eager(expression):
    optimizer_class, params = create_class(eval(f"lambda grad, param, state: {expression}")), make_params(SHAPES)
    reference = train(EagerOptimizer(clone_params(params, torch.float64), optimizer_class, lr=0.1), 1)
    assert_close(get_params(train(optimizer_class(params, lr=0.1), 1)), get_params(reference), atol=1e-5)


def test_empty_tensors_have_slices_without_elements():
    params = make_params([(0, 2, 3, 3), (3, 0, 3, 3), (3, 2, 0, 3), (3, 2, 2, 2)])
    assert all(param.isfinite().all() for param in get_params(train(Standardized(params), 2)))


@pytest.mark.parametrize(("shape", "message"), [((5,), "dim=1 is out of range"), (7 * (1,), "at most 6 dimensions")])
def test_an_unsupported_ndim_raises_only_for_such_a_parameter(shape, message):
    params = make_params([(3, 4), shape])
    optimizer = create_class(lambda grad, param, state: grad / grad.size(1))(params)
    set_grads(params[:1], 0)
    optimizer.step()
    before = take_snapshot(optimizer)
    with pytest.raises(mta.RuleError, match=rf"\['params'\]\[1\] has shape.*{message}"):
        train(optimizer, 1)
    assert_identical(take_snapshot(optimizer), before)


def test_a_rule_that_decays_one_ndim_gets_no_other_decay():
    rule = lambda grad, param, state, *, weight_decay=0.5: grad + weight_decay * param if grad.ndim == 4 else grad  # noqa: E731
    params = [torch.ones(ndim * (1,)) for ndim in (1, 2, 4)]
    train(create_class(rule)(params, lr=1.0), 1, size=0)
    assert [param.item() for param in params] == [1, 1, 0.5]


def test_a_kernel_reads_sizes_and_reduces_slices():
    @mta.kernel
    def center(x):
        x -= x.mean(tuple(range(1, x.dim())), keepdim=True)
        return x.size(-1) * x.dim()

    tensors = [torch.randn(shape) for shape in SHAPES[1:]]
    expected = [tensor.clone() for tensor in tensors]
    for _ in range(4):  # The last calls use the launch cache.
        results = mta.multi_tensor_applier(center, None, [tensors])
        assert results.tolist() == [center.function(tensor) for tensor in expected]
    assert_close(tensors, expected, atol=1e-6)


def step_visible_rows(param, moments, visibility):
    grad, (exp_avg, exp_avg_sq) = param.grad[visibility], moments
    exp_avg[visibility] = 0.9 * exp_avg[visibility] + 0.1 * grad
    exp_avg_sq[visibility] = 0.999 * exp_avg_sq[visibility] + 0.001 * grad**2
    param.data[visibility] -= 0.1 * exp_avg[visibility] / (exp_avg_sq[visibility].sqrt() + 1e-8)


def assert_steps_visible_rows(create_step, device):
    params = make_params(SPLAT_SHAPES, device)
    expected, step = clone_params(params, torch.float64, "cpu"), create_step(params)
    moments = [(torch.zeros_like(param), torch.zeros_like(param)) for param in expected]
    for index in range(5):
        visibility, before = torch.rand(37) < 0.5, clone_params(params)
        set_grads(params, index), set_grads(expected, index)
        step(visibility.to(device))
        for param, param_moments in zip(expected, moments, strict=True):
            step_visible_rows(param, param_moments, visibility)
        assert_identical(*([param.cpu()[~visibility] for param in each] for each in (params, before)))
    assert_close(params, expected, atol=1e-5)


def test_a_step_input_selects_rows(device):
    def create_step(params):
        optimizer = SelectiveAdam(params, max_grad_norm=None)
        assert "visibility" not in optimizer.param_groups[0]
        return lambda visibility: optimizer.step(visibility=visibility)

    assert_steps_visible_rows(create_step, device)


def test_the_documented_selective_adam_selects_rows():
    (snippet,) = [each for each in extract_snippets(ROOT / "docs/custom-rules.md", "python") if "step_inputs" in each]
    exec(snippet, namespace := {})
    assert_steps_visible_rows(lambda params: namespace["SelectiveAdam"](params, lr=0.1).step, "cpu")


def test_float_inputs_pass_through_a_grad_scaler():
    optimizer_class = create_class(
        lambda grad, param, state, *, scale, shift: grad * scale + shift,
        step_inputs={"scale": torch.float32, "shift": torch.float32},
    )
    weight, scaler = torch.zeros(2, 3, requires_grad=True), fo.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer_class([weight], lr=1.0), shift=torch.tensor([[10], [20]]), scale=torch.tensor([1.0, 2.0]))
    assert weight.tolist() == [[-11] * 3, [-22] * 3]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"takes the inputs \(visibility\), but got \(\)"),
        ({"visible": torch.ones(37, dtype=torch.bool)}, r"but got \(visible\)"),
        ({"visibility": torch.ones(36, dtype=torch.bool)}, r"36 rows, but a parameter has shape \(37,\)"),
        ({"visibility": torch.ones(37, 3, dtype=torch.bool)}, "one value per row"),
        ({"visibility": torch.arange(37)}, "must have dtype torch.bool"),
        ({"visibility": [True] * 37}, "must be a plain"),
    ],
)
def test_invalid_step_inputs_change_nothing(inputs, message):
    optimizer = SelectiveAdam(params := make_params(SPLAT_SHAPES))
    set_grads(params, 0)
    for _ in range(3):
        optimizer.step(visibility=torch.ones(37, dtype=torch.bool))
    before = take_snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(**inputs)
    assert_identical(take_snapshot(optimizer), before)


def test_undeclared_step_inputs_raise():
    with pytest.raises(TypeError, match=r"takes the inputs \(\), but got \(mask\)"):
        fo.FusedSGD(make_params([3])).step(mask=torch.ones(3))
    with pytest.raises(TypeError, match="step_inputs must map keywords"):
        create_class(lambda grad, param, state: grad, step_inputs={"mask": torch.bool})(make_params([3]))


def test_the_error_for_an_outside_tensor_names_step_inputs():
    mask = torch.ones(4, 1)
    with pytest.raises(mta.RuleError, match=r"one element.*step_inputs"):
        create_class(lambda grad, param, state: grad * mask)(make_params([(4, 3)]))
