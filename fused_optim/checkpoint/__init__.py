"""Saves and loads checkpoints: ours, and those of torch, apex and bitsandbytes."""
