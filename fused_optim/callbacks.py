"""Lets the integrations, which the core does not import, follow what an optimizer does."""

from collections.abc import Callable
from typing import Any

Callbacks = list[Callable[..., object]]

AFTER_CONSTRUCTION: Callbacks = []
"""These take the optimizer, and also run for one that was copied or unpickled."""
AFTER_WEIGHT_CHANGE: Callbacks = []
"""These take the optimizer and the parameters, when a method other than `step` has changed those."""


def run_callbacks(callbacks: Callbacks, *arguments: Any) -> None:
    """Passes `arguments` to each."""
    for callback in callbacks:
        callback(*arguments)
