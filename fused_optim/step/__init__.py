"""Turns groups and state into batches for the kernels, and runs the passes of a step over them."""
