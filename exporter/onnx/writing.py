"""Writes a model and its weights, one tensor at a time. models/artifact/onnx_file.py has the layout."""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from torchchat.exporter.onnx.graph import WEIGHT_PREFIX
from torchchat.exporter.order import Order
from torchchat.exporter.output import replacing
from torchchat.models.artifact.onnx_file import DataFile, data_path_of, graph_header, metadata
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import Plan

LARGEST_FILE = 2_000_000_000  # protobuf stops at 2 GiB, which leaves room for the graph
_ALIGNMENT = 4096  # of a tensor in the data file, which lets a runtime map it

Tensors = Iterable[tuple[str, Tensor]]


@contextmanager
def model_writer(
    order: Order, source: ModelSource, plan: Plan
) -> Iterator[Callable[[ir.Model, bytes, Tensors], None]]:
    """Each data file has a name of its own, so that renaming the model replaces the pair at one stroke."""
    path = order.path.resolve()
    ours = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    earlier = None
    try:
        with order.output(source, plan) as file:
            earlier = data_path_of(path)
            yield partial(_write, file, ours)
    finally:
        for unused in {ours, earlier} - {data_path_of(path)}:
            if unused and unused.is_file():
                unused.unlink()


def _write(file: BinaryIO, data_path: Path, model: ir.Model, payload: bytes, tensors: Tensors) -> None:
    weights = {
        str(each.name): each for each in model.graph.inputs if str(each.name).startswith(WEIGHT_PREFIX)
    }
    proto = ir.to_proto(model)
    del proto.graph.input[-len(weights) :]
    size = sum(map(_size, weights.values()))
    contents = _contents(weights, tensors)
    data_file = None
    if size + 2 * len(payload) > LARGEST_FILE:
        with replacing(data_path, size, f"{data_path.name.rsplit('.', 2)[0]}.data") as data:
            proto.graph.initializer.extend(_stored_outside(data, data_path.name, *each) for each in contents)
            data_file = DataFile(data_path.name, data.tell())
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    onnx.helper.set_model_props(proto, metadata(payload, data_file))
    file.write(proto.SerializeToString())
    header_at = file.tell()
    file.write(graph_header(0))
    graph_size = file.write(graph)
    for tensor, content in contents:  # none is left if they went into the data file
        tensor.raw_data = content.tobytes()
        # A message may be written in pieces: its repeated fields add up.
        graph_size += file.write(onnx.GraphProto(initializer=[tensor]).SerializeToString())
    file.seek(header_at)
    file.write(graph_header(graph_size))


def _contents(
    weights: dict[str, ir.Value], tensors: Tensors
) -> Iterator[tuple[onnx.TensorProto, memoryview]]:
    """Each weight that the graph uses, as an empty initializer and its bytes."""
    for name, tensor in tensors:
        if value := weights.get(WEIGHT_PREFIX + name):
            content = tensor.flatten().view(torch.uint8).numpy().data
            assert value.shape and value.dtype and len(content) == _size(value), name
            yield onnx.TensorProto(name=value.name, dims=value.shape.numpy(), data_type=value.dtype), content


def _stored_outside(
    data: BinaryIO, name: str, tensor: onnx.TensorProto, content: memoryview
) -> onnx.TensorProto:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": name, "offset": data.tell(), "length": len(content)}.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(content)
    return tensor


def _size(weight: ir.Value) -> int:
    assert weight.shape and weight.dtype
    return math.ceil(math.prod(weight.shape.numpy()) * weight.dtype.itemsize)
