"""Matrices in the layouts that ONNX's operators read. They hold the values of their eager twins."""

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.exporter.onnx.operators import ORT_DOMAIN, operator
from torchchat.models.matrix import weight
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.methods.rounding import Quantized

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128  # of MatMulNBits, whose blocks are powers of two
_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 0, 4  # its accuracy levels


class GemmMatrix(FloatMatrix):
    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return _gather(self.values, rows)

    def product(self, x: Tensor) -> Tensor:
        return _linear(x, self.values)


class CodedMatrix(IntegerMatrix):
    """Operators take whole zero points, and ours are not. Their share is a second, small product."""

    def __init__(self, twin: IntegerMatrix, dtype: torch.dtype) -> None:
        super().__init__(twin.rows, twin.columns, twin.packing, twin.group_size, twin.zeros is None)
        self.int8_activations, self.method = twin.int8_activations, twin.method
        self.bits, self.dtype = twin.packing.bits, dtype
        self.used_groups = -(-self.columns // self.group_size)
        self.scales = weight(self.rows, self.used_groups, dtype=torch.float16)
        self.zeros = None if twin.zeros is None else weight(*self.scales.shape, dtype=torch.float16)

    def store(self, quantized: Quantized) -> dict[str, Tensor]:
        codes, scales, zeros = quantized
        fields = {"scales": scales} if zeros is None else {"scales": scales, "zeros": zeros}
        stored = {name: field[:, : self.used_groups, 0] for name, field in fields.items()}
        return stored | {"words": self._words(codes.flatten(1)[:, : self.columns])}

    def product(self, x: Tensor) -> Tensor:
        """`[tokens, columns]` to `[tokens, rows]`. A runtime folds the work on scales at load."""
        scales = self.scales.to(self.dtype)
        y = self._multiply(x, scales)
        if self.zeros is None:
            return y
        sums = _grouped(x, self.group_size).sum(-1)
        return operator("Gemm", [sums, self.zeros.to(self.dtype) * scales, y], y, alpha=-1.0, transB=1)

    def _values(self, codes: Tensor, rows: Tensor | slice) -> Tensor:
        """Those rows' values, from their codes as floats."""
        steps = _grouped(codes, self.group_size)
        if self.zeros is not None:
            steps = steps - _gather(self.zeros, rows).float()[..., None]
        return (steps * _gather(self.scales, rows).float()[..., None]).flatten(1)[:, : self.columns]

    def _dequantized(self, scales: Tensor, axis: int) -> Tensor:
        """For signed codes whose columns, like the groups of `scales`, run along that axis."""
        grouping = {"axis": axis, "block_size": self.group_size}
        if self.used_groups == 1:
            scales, grouping = scales.flatten(), {"axis": 1 - axis}
        return operator("DequantizeLinear", [self.words, scales], scales, self.words.shape, **grouping)

    def _words(self, codes: Tensor) -> Tensor:
        return codes

    @abstractmethod
    def _multiply(self, x: Tensor, scales: Tensor) -> Tensor:
        """The product as if all zeros were 0."""


class Int8Matrix(CodedMatrix):
    """Codes `[rows, columns]` for DequantizeLinear and Gemm, where ONNX Runtime leaves activations exact."""

    def __init__(self, twin: IntegerMatrix, dtype: torch.dtype) -> None:
        super().__init__(twin, dtype)
        self.words = weight(self.rows, self.columns, dtype=torch.int8)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self._values(_gather(self.words, rows).float(), rows)

    def _multiply(self, x: Tensor, scales: Tensor) -> Tensor:
        return _linear(x, self._dequantized(scales, axis=1))


class Int4Matrix(CodedMatrix):
    """Codes `[columns, rows]` for DequantizeLinear and MatMul, a pair that runtimes know to fuse."""

    def __init__(self, twin: IntegerMatrix, dtype: torch.dtype) -> None:
        super().__init__(twin, dtype)
        self.words = weight(self.columns, self.rows, dtype=torch.int8)  # it gets its true type after tracing

    def arrange(self, stacked: Tensor) -> Tensor:
        if stacked.is_floating_point():
            return stacked
        codes = stacked.T.flatten().view(torch.uint8)
        return _in_pairs(F.pad(codes, (0, len(codes) % 2)) & 15)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Gather takes no 4-bit tensor. This is a tied head, whose product needs all the values anyway."""
        values = _gather(self._dequantized(self.scales.to(self.dtype).T, axis=0), rows, 1).T
        if self.zeros is None:
            return values
        return values + self._values(torch.zeros_like(values), rows)

    def _multiply(self, x: Tensor, scales: Tensor) -> Tensor:
        return x @ self._dequantized(scales.T, axis=0)


class BlockedMatrix(CodedMatrix):
    """Codes plus half their range, `[rows, blocks, bytes]`, for MatMulNBits and for looking rows up."""

    rounds_activations = False  # to int8 in each block: the CPU's one fast path
    keeps_remainder = False  # multiplies what that rounding leaves as well, which undoes its error

    def __init__(self, twin: IntegerMatrix, dtype: torch.dtype) -> None:
        super().__init__(twin, dtype)
        self.block = math.gcd(self.group_size, _LARGEST_BLOCK)
        self.multipliable = self.block >= _SMALLEST_BLOCK or self.used_groups == 1
        self.block = max(self.block, _SMALLEST_BLOCK)
        self.blocks = -(-self.columns // self.block)
        self.words = weight(self.rows, self.blocks, self.block * self.bits // 8, dtype=torch.uint8)

    def _words(self, codes: Tensor) -> Tensor:
        unsigned = _grouped(codes, self.block).view(torch.uint8) + (1 << self.bits - 1)
        return unsigned if self.bits == 8 else _in_pairs(unsigned)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        fields = _gather(self.words, rows).flatten(1).float()
        if self.bits == 4:
            high = (fields / 16).floor()
            fields = torch.stack([fields - 16 * high, high], -1).flatten(1)
        return self._values(fields[:, : self.columns] - (1 << self.bits - 1), rows)

    def _multiply(self, x: Tensor, scales: Tensor) -> Tensor:
        if self.blocks != self.used_groups:
            repeats = -(-self.group_size // self.block)
            scales = scales[..., None].expand(-1, -1, repeats).flatten(1)[:, : self.blocks]
        if self.keeps_remainder:
            blocks = _grouped(x, self.block)
            step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
            rounded = ((blocks / step).round() * step).flatten(1)[:, : self.columns]
            x = torch.cat([rounded, x - rounded])
        y = operator(
            f"{ORT_DOMAIN}::MatMulNBits",
            [x, self.words, scales],
            x,
            (x.shape[0], self.rows),
            K=self.columns,
            N=self.rows,
            bits=self.bits,
            block_size=self.block,
            accuracy_level=_INT8_ACTIVATIONS if self.rounds_activations else _FLOAT_ACTIVATIONS,
        )
        return y.reshape(2, -1, self.rows).sum(0) if self.keeps_remainder else y


def _linear(x: Tensor, values: Tensor) -> Tensor:
    return operator("Gemm", [x, values], x, (x.shape[0], values.shape[0]), transB=1)


def _gather(table: Tensor, rows: Tensor | slice, axis: int = 0) -> Tensor:
    assert isinstance(rows, Tensor), "only an embedding's rows are looked up"
    return table.index_select(axis, rows)


def _grouped(x: Tensor, size: int) -> Tensor:
    """`[any, columns]` to `[any, groups, size]`, padded with zeros."""
    padding = -x.shape[1] % size
    return (F.pad(x, (0, padding)) if padding else x).reshape(-1, (x.shape[1] + padding) // size, size)


def _in_pairs(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4
