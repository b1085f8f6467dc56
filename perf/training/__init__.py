"""Benchmarks whole training iterations of a Llama-shaped model: `python -m perf.training`."""
