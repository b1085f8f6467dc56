"""The storage formats of kernels/formats, and tensors that are encoded in them."""
