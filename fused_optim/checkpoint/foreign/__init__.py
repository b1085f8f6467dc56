"""Readers for the checkpoints of other libraries."""
