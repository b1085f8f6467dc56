"""The CUDA backend. It is imported on the first launch with a CUDA tensor."""

import torch

try:
    import cuda.bindings  # noqa: F401
except ModuleNotFoundError as error:
    # PyPI's torch depends on this package, but conda-forge's and some other builds do not.
    _major = (torch.version.cuda or "13").partition(".")[0]
    raise ModuleNotFoundError(
        f"fused-optim needs the package cuda-bindings for tensors on a GPU, in the version for your torch's CUDA "
        f'{_major}. Run `pip install "cuda-bindings=={_major}.*"` or `conda install "cuda-bindings={_major}"`, or '
        f"install fused-optim with its extra cu{_major}.",
        name="cuda.bindings",
    ) from error
