"""The cautious options with rules that compute their own learning rate."""

import copy

import pytest

from tests.support.assertions import assert_close
from tests.support.reference_cases import create_fused_optimizer, train_on_quadratic
from tests.support.training import clone_params, get_params, make_params


@pytest.mark.parametrize("name", ["StableAdamW", "Prodigy", "Adafactor"])
@pytest.mark.parametrize("option", ["cautious", "cautious_weight_decay"])
def test_cautious_options_separate_update_and_decay_with_at_rate(name, option):
    source = train_on_quadratic(create_fused_optimizer(name, make_params([(67, 65)])), range(9))
    (initial,) = clone_params(get_params(source))

    def compute_update(**settings):
        optimizer = copy.deepcopy(source)
        optimizer.param_groups[0] |= settings
        (p,) = get_params(train_on_quadratic(optimizer, [9]))
        return (initial - p).detach(), p.grad

    (update, grad), (update_with_decay, _) = compute_update(weight_decay=0), compute_update(weight_decay=2.0)
    decay = update_with_decay - update
    if option == "cautious":
        mask = update * grad > 0
        expected = update * mask / mask.float().mean() + decay
    else:
        expected = update + decay * (update * initial >= 0)
    has_reliable_sign = update.abs() > 1e-6  # Rounding the weight hides the sign of a smaller update.
    assert_close(
        [compute_update(weight_decay=2.0, **{option: True})[0][has_reliable_sign]],
        [expected[has_reliable_sign]],
        rtol=2e-3,
    )
