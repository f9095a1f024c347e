"""A product and its whole `Fusion` as one XNNPACK graph, which takes any number of tokens.

ExecuTorch's partitioner would find these graphs again in the traced model, through several unpacked copies of
every matrix. Stating them needs no copy, and leaves the compiler a quarter of the nodes.
"""

import hashlib
import math
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary
from executorch.backends.xnnpack.utils import xnnpack_constants as constants
from torch import Tensor

from torchchat.exporter.pte.formats import XnnpackMatrix
from torchchat.models.config import Activation
from torchchat.models.matrix import Fusion, Matrix

NamedData = dict[str, memoryview]  # by `content_key`

_TYPES = xnn.XNNDatatype
_NONE = constants.XNN_INVALID_VALUE_ID


def content_key(data: bytes | memoryview) -> str:
    """XNNPACK's cache of packed weights knows them by name, across all the models of a process."""
    return hashlib.sha256(data).hexdigest()


def product_graph(matrix: Matrix, fusion: Fusion, named_data: NamedData) -> bytes:
    """Its arguments are the activations, the residual if there is one, and the result."""
    graph = _Graph(named_data)
    rows = matrix.rows // 2 if fusion.gated else matrix.rows
    x = graph.input(matrix.columns)
    residual = None if fusion.residual is None else graph.input(rows)
    if fusion.norm is not None:
        x = graph.rms_norm(x, fusion.norm, fusion.norm_eps)
    if isinstance(matrix, XnnpackMatrix):
        x = graph.operand(x, matrix)
    products = []
    for part in (slice(first, first + rows) for first in range(0, matrix.rows, rows)):
        y = graph.linear(x, graph.filter(matrix, part))
        if fusion.bias is not None:  # Given to a product of floats and integers, it would be scaled too.
            y = graph.apply(xnn.XNNAdd, y, graph.constant(fusion.bias[part]))
        products.append(y)
    y, *up = products
    if fusion.gated:
        y = graph.apply(xnn.XNNMultiply, graph.activation(y, fusion.gated), *up)
    if fusion.scale != 1:
        y = graph.apply(xnn.XNNMultiply, y, graph.scalar(fusion.scale))
    if residual is not None:
        y = graph.apply(xnn.XNNAdd, y, residual)
    return graph.serialize(y)


class _Graph:
    """Values are known by their index. The runtime replaces an activation's first size at each call."""

    def __init__(self, named_data: NamedData) -> None:
        self._named_data = named_data
        self._graph = xnn.XNNGraph("0", [], [], 0, [], [], [xnn.ConstantDataOffset(0, 0)])
        self._tensors: list[Any] = []

    def _value(
        self, *shape: int, datatype: Any = _TYPES.xnn_datatype_fp32, data: int = 0, grid: Any = None
    ) -> int:
        index = len(self._tensors)
        tensor = xnn.XNNTensorValue(datatype, len(shape), list(shape), data, _NONE, 0, index)
        self._tensors.append(tensor)
        self._graph.xvalues.append(xnn.XValue(xnn.XNNQuantizedTensorValue(tensor, grid) if grid else tensor))
        return index

    def _data(self, tensor: Tensor) -> int:
        data = tensor.detach().flatten().view(torch.uint8).numpy().data
        self._named_data[key := content_key(data)] = data
        self._graph.constant_data.append(xnn.ConstantDataOffset(constants.UINT64_MAX, len(data), key))
        return len(self._graph.constant_data) - 1

    def _add(self, node: Any) -> int:
        self._graph.xnodes.append(xnn.XNode(node, debug_handle=0))
        return int(node.output_id)

    def _expose(self, value: int, flag: int, listed: list[int]) -> int:
        self._tensors[value].external_id, self._tensors[value].flags = self._graph.num_externs, flag
        self._graph.num_externs += 1
        listed.append(value)
        return value

    def input(self, width: int) -> int:
        return self._expose(
            self._value(1, width), constants.XNN_VALUE_FLAG_EXTERNAL_INPUT, self._graph.input_ids
        )

    def serialize(self, result: int) -> bytes:
        self._expose(result, constants.XNN_VALUE_FLAG_EXTERNAL_OUTPUT, self._graph.output_ids)
        return bytes(serialize_xnnpack_binary(self._graph, bytearray()))

    def constant(self, tensor: Tensor) -> int:
        return self._value(*tensor.shape, data=self._data(tensor))

    def scalar(self, value: float) -> int:
        return self.constant(torch.tensor([value], dtype=torch.float32))

    def apply(self, operator: Any, *operands: int) -> int:
        """An elementwise operator. The first operand has the result's shape."""
        return self._add(operator(*operands, self._value(*self._tensors[operands[0]].dims), 0))

    def linear(self, x: int, filter: int, bias: Tensor | None = None) -> int:
        result = self._value(1, self._tensors[filter].dims[0])
        return self._add(
            xnn.XNNFullyConnected(x, filter, _NONE if bias is None else self.constant(bias), result, 0)
        )

    def rms_norm(self, x: int, gain: Tensor, eps: float) -> int:
        # The schema has no mean of a row.
        averaging = self.constant(torch.full((1, len(gain)), 1 / len(gain)))
        mean = self.linear(self.apply(xnn.XNNSquare, x), averaging, torch.tensor([eps]))
        normed = self.apply(xnn.XNNMultiply, x, self.apply(xnn.XNNReciprocalSquareRoot, mean))
        return self.apply(xnn.XNNMultiply, normed, self.constant(gain))

    def activation(self, x: int, kind: Activation) -> int:
        """Both are x * sigmoid(u), since (1 + tanh(v)) / 2 is sigmoid(2 * v)."""
        u = x
        if kind == "gelu_tanh":
            slope = 2 * math.sqrt(2 / math.pi)
            u = self.apply(xnn.XNNMultiply, self.apply(xnn.XNNSquare, x), self.scalar(0.044715 * slope))
            u = self.apply(xnn.XNNMultiply, self.apply(xnn.XNNAdd, u, self.scalar(slope)), x)
        return self.apply(xnn.XNNMultiply, x, self.apply(xnn.XNNSigmoid, u))

    def operand(self, x: int, matrix: XnnpackMatrix) -> int:
        width = matrix.stored_columns
        if padding := width - matrix.columns:
            x = self._add(xnn.XNNStaticConstantPad([0, 0], [0, padding], 0.0, x, self._value(1, width), 0))
        if not matrix.int8_activations:
            return x
        rounded = self._value(1, width, datatype=_TYPES.xnn_datatype_qdint8, grid=xnn.PerTokenDynamicQuant(1))
        return self._add(xnn.XNNConvert(x, rounded, 0))

    def filter(self, matrix: Matrix, rows: slice) -> int:
        if not isinstance(matrix, XnnpackMatrix):
            return self.constant(matrix.dense(rows))
        words, scales = matrix.words[rows], matrix.scales[rows]
        stored = {"scale_buffer_idx": self._data(scales), "num_scales": scales.numel()}
        if matrix.groups > 1:
            datatype, grid = (
                _TYPES.xnn_datatype_qbint4,
                xnn.PerChannelGroupQuant([], 0, matrix.block, **stored),
            )
        else:
            datatype = _TYPES.xnn_datatype_qcint4 if matrix.layout.bits == 4 else _TYPES.xnn_datatype_qcint8
            grid = xnn.PerChannelQuant([], 0, **stored)
        return self._value(
            len(words), matrix.stored_columns, datatype=datatype, data=self._data(words), grid=grid
        )
