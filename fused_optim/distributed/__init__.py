"""Collectives, DTensors, and how the parameters are sharded or replicated across ranks."""
