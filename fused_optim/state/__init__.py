"""What an optimizer keeps for each parameter: its layout, and how it is built, read and shown."""
