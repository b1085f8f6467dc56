"""FusedGaLore against galore-torch."""

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import compute_relative_error
from tests.support.training import clone_params, make_params, train

galore_torch = pytest.importorskip("galore_torch")


def compute_updates(optimizer_class, dtype, group):
    params = clone_params(initial := make_params([(7,), (20, 12), (12, 20), (8, 8)]), dtype)
    groups = [{"params": params[:1]}, {"params": params[1:], "rank": 4, "scale": 0.25} | group]
    train(optimizer_class(groups, lr=0.01, weight_decay=0.1, no_deprecation_warning=True), 100)
    return [param.detach().double() - weight.detach() for param, weight in zip(params, initial, strict=True)]


@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "left", "right", "full"])
# Either without a second SVD or without a first moment, the weights do not depend on the signs of singular vectors.
@pytest.mark.parametrize("group", [{"update_proj_gap": 200}, {"update_proj_gap": 30, "betas": (0.0, 0.999)}], ids=str)
def test_the_error_against_fp64_is_within_twice_that_of_the_package(proj_type, group):
    # After a refresh, the projection on both sides is diagonal. A small eps would amplify its rounding errors.
    group = group | {"proj_type": proj_type, "eps": 0.1 if proj_type == "full" else 1e-6}
    expected = compute_updates(galore_torch.GaLoreAdamW, torch.float64, group)
    error, package_error = (
        compute_relative_error(compute_updates(each, torch.float32, group), expected)
        for each in (fo.FusedGaLore, galore_torch.GaLoreAdamW)
    )
    assert error < 2 * package_error < 1e-4
