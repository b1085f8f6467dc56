"""Built-in optimizers whose state includes a copy of the weight."""

import pytest
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests.support.assertions import assert_identical
from tests.support.optimizers import set_train_mode
from tests.support.reference_cases import create_fused_optimizer, train_on_quadratic
from tests.support.training import get_params


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "Prodigy"])
def test_state_allocated_for_a_checkpoint_does_not_retain_old_weights(name):
    early, late = (nn.Linear(5, 4) for _ in range(2))
    optimizers = [create_fused_optimizer(name, model.parameters()) for model in (early, late)]
    get_optimizer_state_dict(late, optimizers[1])
    getattr(optimizers[1], "eval", lambda: None)()
    late.load_state_dict(early.state_dict())
    set_train_mode(optimizers[1])
    assert_identical(*(get_params(train_on_quadratic(each, range(4))) for each in optimizers))
