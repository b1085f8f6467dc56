"""The training example with each of its optimizers."""

import pytest

from examples import train as example


@pytest.mark.parametrize("name", example.OPTIMIZERS)
def test_the_example_trains_with_each_optimizer(name):
    losses = example.train(example.parse_arguments(["--optimizer", name, "--steps", "8", "--device", "cpu"]))[2]
    assert losses[-1] < losses[0]
