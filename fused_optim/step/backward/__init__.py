"""Stepping during backward, which frees each gradient as soon as it has been used."""
