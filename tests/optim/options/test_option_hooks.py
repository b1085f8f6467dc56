"""An OptionSpec's hooks and state work with every format and option, without code elsewhere."""

import pytest
import torch

import fused_optim as fo
from fused_optim.state.spec import KINDS, Kind, StateSpec
from mta.tracing import Granularity

AVERAGE = StateSpec("update_avg", KINDS["signed"])


def clamp_gradient(context):
    limit = context.get_setting("grad_limit") / context.grad_factor
    context.grad = context.grad.clamp(-limit, limit)


def average_update(context):
    context.store_state(AVERAGE.name, context.load_state(AVERAGE.name).lerp(context.update, 0.5))


class ClampedSGD(fo.FusedOptimizer):
    option_specs = (
        fo.OptionSpec("grad_limit", before_rule=clamp_gradient, state=(AVERAGE,), after_rule=average_update),
    )

    @staticmethod
    def rule(grad, param, state):
        return grad

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 1.0, "grad_limit": 0.5}, **options)


@pytest.mark.parametrize("skip_zeros", [False, True])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-6), ({"state_format": "int8"}, 0.01), ({"state_format": "int8", "block_wise": False}, 0.01)],
)
def test_hooks_change_the_gradient_and_keep_state(options, tolerance, skip_zeros):
    generator = torch.Generator().manual_seed(0)
    param, expected_param, expected_average = torch.zeros(3, 5000).unbind()
    param = param.clone()
    optimizer = ClampedSGD([param], skip_zeros=skip_zeros, **options)
    for _ in range(3):
        grad = torch.randn(5000, generator=generator).relu()
        param.grad = 4 * grad
        optimizer.take_step(None, {"grad_scale": 0.25})
        update = grad.clamp(max=0.5)
        expected_param = expected_param - update
        expected_average = expected_average.where((grad == 0) & skip_zeros, expected_average.lerp(update, 0.5))
    torch.testing.assert_close(param, expected_param)
    torch.testing.assert_close(optimizer.moments(param)[AVERAGE.name], expected_average, atol=tolerance, rtol=0)


def test_only_a_moment_can_be_quantized():
    with pytest.raises(ValueError, match="'rows' has sign='positive'"):
        StateSpec("rows", Kind(Granularity.ROW, "positive"))


class Clipped(fo.FusedOptimizer):
    @staticmethod
    def rule(grad, param, state, *, lr=1.0, clip=False, eps=None):
        return (grad.clamp(max=clip) if clip else grad) + (0 if eps is None else eps[1])


def test_the_default_of_a_rule_does_not_convert_other_values():
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    Clipped([param], clip=0.25, eps=(1.0, 0.5)).step()
    assert param.item() == -0.75
