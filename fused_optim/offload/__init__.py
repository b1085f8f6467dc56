"""State in host memory."""
