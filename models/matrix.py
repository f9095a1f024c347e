"""A stored weight matrix, and a product with it together with the work that kernels fuse around it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchchat.models.config import Activation


def weight(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    """Room for a stored tensor. A parameter, because AOTInductor copies every buffer while compiling."""
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Matrix(nn.Module, ABC):
    """A `[rows, columns]` matrix in some stored format."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows = rows
        self.columns = columns

    @abstractmethod
    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The exact values of those rows, as floats."""

    @abstractmethod
    def encode(self, values: Tensor) -> dict[str, Tensor]:
        """The tensors that store `values` `[any rows, columns]`, by attribute name."""

    def arrange(self, stacked: Tensor) -> Tensor:
        """One of `encode`'s tensors for all the rows, in its stored order."""
        return stacked

    def operand(self, x: Tensor) -> Tensor:
        """What the matrix is multiplied by, given the activations `[tokens, columns]`."""
        return x


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain


AddNormed = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


def add_normed_reference(hidden: Tensor, x: Tensor, gain: Tensor, eps: float, scale: float) -> Tensor:
    return hidden + scale * rms_norm(x, gain, eps)


@dataclass(frozen=True)
class Fusion:
    """What surrounds a product, in order: norm, (product), bias, gate, scale, residual, cast."""

    norm: Tensor | None = None  # [columns]
    norm_eps: float = 0.0
    bias: Tensor | None = None  # [rows]
    gated: Activation | None = None  # activation(first half of the rows) * second half
    scale: float = 1.0
    residual: Tensor | None = None
    float32_output: bool = False
    upcoming: Matrix | None = None  # a hint: read soon after, so worth fetching while memory is idle

    def before(self, x: Tensor) -> Tensor:
        return x if self.norm is None else rms_norm(x, self.norm, self.norm_eps)

    def after(self, y: Tensor) -> Tensor:
        if self.bias is not None:
            y = y + self.bias
        if self.gated:
            gate, up = y.chunk(2, dim=-1)
            y = (F.silu(gate) if self.gated == "silu" else F.gelu(gate, approximate="tanh")) * up
        if self.scale != 1:
            y = y * self.scale
        if self.residual is not None:
            y = y + self.residual
        return y.float() if self.float32_output else y


Project = Callable[[Tensor, Matrix, Fusion], Tensor]

# Bounds the memory that the plain path needs to widen a packed matrix.
_REFERENCE_BLOCK_VALUES = 1 << 24


def project_reference(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    """`[tokens, columns]` to `[tokens, rows]`: the plain twin of every tuned product."""
    x = matrix.operand(fusion.before(x))
    block = max(1, _REFERENCE_BLOCK_VALUES // matrix.columns)
    parts = [
        F.linear(x, matrix.dense(slice(first, first + block)).to(x.dtype))
        for first in range(0, matrix.rows, block)
    ]
    return fusion.after(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1))
