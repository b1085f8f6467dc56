"""Selects the cases of a slow test that CI runs."""

import pytest


def sample_cases(values, stride):
    """Returns `values` for `parametrize`. All but every `stride`-th one run only with --exhaustive."""
    return [
        pytest.param(value, marks=pytest.mark.exhaustive if index % stride else ())
        for index, value in enumerate(values)
    ]
