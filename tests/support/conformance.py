"""Runs the inputs of torch's optimizer tests through the fused classes, against torch's classes in fp64."""

import copy
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import fused_optim as fo
from tests.support.assertions import assert_close
from tests.support.training import get_params, make_params, train

FUSED_CLASSES = {
    torch.optim.AdamW: fo.FusedAdamW,
    torch.optim.SGD: fo.FusedSGD,
    torch.optim.RMSprop: fo.FusedRMSprop,
    torch.optim.Adagrad: fo.FusedAdagrad,
}


def check_matches_torch(torch_class, kwargs):
    fused = train(FUSED_CLASSES[torch_class](make_params([(9, 9)]), **copy.deepcopy(kwargs)), 3)
    torch_kwargs = {key: value for key, value in copy.deepcopy(kwargs).items() if key != "capturable"}
    reference = train(torch_class(make_params([(9, 9)], dtype=torch.float64), **torch_kwargs), 3)
    saved = copy.deepcopy([fused.state_dict(), reference.state_dict()])
    reference.load_state_dict(saved[0])
    fused.load_state_dict(saved[1])
    assert_close(get_params(train(fused, range(3, 6))), get_params(train(reference, range(3, 6))))


def expect_error_or_warning(error):
    """The fused classes raise and warn as torch does, except that a duplicate parameter is an error."""
    if "duplicate parameters" in error.optimizer_error_input.desc:
        return pytest.raises(ValueError)
    if issubclass(error.error_type, Warning):
        return pytest.warns(error.error_type, match=error.error_regex)
    return pytest.raises(error.error_type)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    case_count = 0
    for entry in optim_db:
        if entry.optim_cls not in FUSED_CLASSES:
            continue
        for case in entry.optim_inputs_func(device="cuda", dtype=torch.float32):
            check_matches_torch(entry.optim_cls, case.kwargs)
            case_count += 1
        for error in entry.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            case = error.optimizer_error_input
            if not {"foreach", "betas"} & case.kwargs.keys():
                with expect_error_or_warning(error):
                    FUSED_CLASSES[entry.optim_cls](
                        make_params([3]) if case.params is None else case.params, **case.kwargs
                    )
    assert case_count > 25
