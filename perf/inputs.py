"""The lists of tensors that jobs are timed on. Their shapes are those of real models; their values are random."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]

_MAX_CHECKED_NUMEL = 2**22


def get_transformer_shapes(layers: int, width: int, embeddings: Sequence[int], fused_qkv: bool) -> list[Shape]:
    def get_linear_shapes(rows: int, columns: int) -> list[Shape]:
        return [(rows, columns), (rows,)]

    norm: list[Shape] = [(width,), (width,)]
    qkv = get_linear_shapes(3 * width, width) if fused_qkv else 3 * get_linear_shapes(width, width)
    layer = (
        norm
        + qkv
        + get_linear_shapes(width, width)
        + norm
        + get_linear_shapes(4 * width, width)
        + get_linear_shapes(width, 4 * width)
    )
    return [*((rows, width) for rows in embeddings), *(layers * layer), *norm]


def get_resnet50_shapes() -> list[Shape]:
    def get_conv_shapes(out_channels: int, in_channels: int, kernel_size: int) -> list[Shape]:
        return [(out_channels, in_channels, kernel_size, kernel_size), (out_channels,), (out_channels,)]

    shapes, channels = get_conv_shapes(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += (
                get_conv_shapes(width, channels, 1)
                + get_conv_shapes(width, width, 3)
                + get_conv_shapes(4 * width, width, 1)
            )
            shapes += get_conv_shapes(4 * width, channels, 1) if block == 0 else []
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


@cache
def _get_noise_pool(device: torch.device) -> Tensor:
    return torch.randn(2**22 + 1, device=device)


@dataclass(frozen=True)
class Input:
    shapes: Sequence[Shape]
    channels_last: bool = False
    offset: int = 0
    """The storage offset of each tensor, in elements. A nonzero offset misaligns it."""
    group_per_parameter: bool = False
    gradient_fraction: float = 1
    """Below 1, a different random subset of the parameters has a gradient at each step."""
    new_gradients: bool = False
    gradient_scale: float = 1e-2
    needs_gpu: bool = False

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def numel(self) -> float:
        return sum(self.sizes) * self.gradient_fraction

    @property
    def sample_indices(self) -> list[int]:
        """The indices to check: the first, the largest and the last of the tensors that are cheap in fp64."""
        sizes = self.sizes
        limit = max(_MAX_CHECKED_NUMEL, min(sizes))
        small_indices = [index for index, size in enumerate(sizes) if size <= limit]
        return sorted({small_indices[0], max(reversed(small_indices), key=sizes.__getitem__), small_indices[-1]})

    @staticmethod
    def randomize(tensors: list[Tensor], scale: float, positive: bool = False) -> None:
        """Fills dense tensors with new values. Copying from one noise pool is much faster than sampling each value."""
        noise = _get_noise_pool(tensors[0].device).roll(random.randrange(2**22)) * scale
        noise = (noise.abs() if positive else noise).to(tensors[0].dtype)
        for tensor in tensors:
            for chunk in tensor.as_strided((tensor.numel(),), (1,)).split(len(noise)):
                chunk.copy_(noise[: len(chunk)])

    def create_tensors(
        self, device: str, dtype: torch.dtype = torch.float32, scale: float = 1, positive: bool = False
    ) -> list[Tensor]:
        tensors = []
        for shape in self.shapes:
            flat = torch.empty(math.prod(shape) + self.offset, dtype=dtype, device=device)[self.offset :]
            tensor = flat.view(shape).detach()
            is_channels_last = self.channels_last and len(shape) == 4
            tensors.append(tensor.contiguous(memory_format=torch.channels_last) if is_channels_last else tensor)
        self.randomize(tensors, scale, positive)
        return tensors

    def create_parameters(self, device: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        params: list[Tensor] = [torch.nn.Parameter(tensor) for tensor in self.create_tensors(device, dtype)]
        for param, grad in zip(params, self.create_tensors(device, dtype, self.gradient_scale), strict=True):
            param.grad = grad
        return params

    def create_groups(self, params: list[Tensor]) -> list[dict[str, Any]]:
        if self.group_per_parameter:
            return [{"params": [param], "lr": 1e-3 * 0.999**index} for index, param in enumerate(params)]
        return [{"params": params}]


def get_gradients(params: list[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


GPT2 = get_transformer_shapes(12, 768, (50257, 1024), fused_qkv=True)
LORA: list[Shape] = [shape for _ in range(224) for shape in ((8, 768), (768, 8))]
_ODD_SHAPES: list[Shape] = [(length,) for length in random.Random(0).sample(range(1, 200_000, 2), 600)]

INPUTS = {
    "gpt2": Input(GPT2),
    "gpt2_xl": Input(get_transformer_shapes(48, 1600, (50257, 1024), fused_qkv=True), needs_gpu=True),
    "lora": Input(LORA),
    "tiny": Input(1024 * [(64,)]),
    "resnet50": Input(get_resnet50_shapes(), channels_last=True),
    "bert": Input([*get_transformer_shapes(12, 768, (30522, 512, 2), fused_qkv=False), (768, 768), (768,)]),
    "experts": Input(3072 * [(128, 256)], gradient_fraction=0.25),
    "gpt2_matrices": Input([shape for shape in GPT2[2:] if len(shape) == 2]),
    "gpt2_layer": Input([shape for shape in GPT2[2:] if len(shape) == 2][:4]),
    "small_matrices": Input(256 * [(32, 32), (16, 64)]),
    "expert_matrices": Input(256 * [(128, 512)]),
    "square": Input([(4096, 4096)]),
    "single": Input([(256, 256)]),
    "odd": Input(_ODD_SHAPES),
    "misaligned": Input(_ODD_SHAPES, offset=1),
    "groups": Input(LORA, group_per_parameter=True),
    "new_grads": Input(LORA, new_gradients=True),
    "subnormal": Input([(4096, 4096)], gradient_scale=1e-20),
    "10k": Input(10_000 * [(64,)]),
    "100k": Input(100_000 * [(64,)]),
}
