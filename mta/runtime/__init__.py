"""Launches schedules on batches of tensors."""
