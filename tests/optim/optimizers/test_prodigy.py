"""FusedProdigy's global estimate `d`."""

import pytest

from tests.support.assertions import assert_close, assert_identical
from tests.support.reference_cases import SHAPES, create_fused_optimizer, train_on_quadratic
from tests.support.training import clone_params, get_params, make_params, train


def test_prodigy_has_one_estimate_for_all_groups():
    initial = make_params(SHAPES)
    one_group, params = (
        train_on_quadratic(create_fused_optimizer("Prodigy", clone_params(initial)), range(20)),
        clone_params(initial),
    )
    (frozen,) = make_params([8])
    three_groups = create_fused_optimizer(
        "Prodigy", [{"params": params[:1]}, {"params": params[1:]}, {"params": [frozen], "lr": 0.0}]
    )
    train_on_quadratic(three_groups, range(20))
    assert_close(params, get_params(one_group))
    assert_identical([frozen], make_params([8]))
    assert [float(group["d"]) for group in three_groups.param_groups] == pytest.approx(
        3 * [float(one_group.param_groups[0]["d"])]
    )
    with pytest.raises(ValueError, match="d_coef"):
        three_groups.add_param_group({"params": make_params([2]), "d_coef": 2.0})


def test_prodigy_does_not_step_until_a_gradient_is_nonzero():
    optimizer = train(create_fused_optimizer("Prodigy", make_params(SHAPES)), 3, size=0)
    assert_identical(get_params(optimizer), make_params(SHAPES))
    assert (optimizer.param_groups[0]["d"], optimizer.param_groups[0]["k"]) == (1e-3, 0)
