"""The options of a group and of an optimizer: their specs, their validation, and what each adds to a step."""
