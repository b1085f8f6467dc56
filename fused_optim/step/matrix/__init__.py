"""The step of a rule that calls matrix functions."""
