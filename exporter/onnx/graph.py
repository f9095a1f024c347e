"""Traces a step into an optimised graph whose weights are still inputs, so that none is read or folded."""

import logging
import warnings
from itertools import chain

import onnx_ir as ir
import torch
from onnxscript.optimizer import optimize_ir

from torchchat.exporter.onnx.matrices import Int4Matrix
from torchchat.exporter.onnx.operators import OPSET, ORT_DOMAIN
from torchchat.exporter.onnx.step import Step

WEIGHT_PREFIX = "decoder."


def trace(step: Step, dynamic_shapes: bool) -> ir.Model:
    model = _exported(step, dynamic_shapes)
    graph = model.graph
    for name in [name for name in graph.initializers if name.startswith(WEIGHT_PREFIX)]:
        value = graph.initializers.pop(name)
        value.const_value = None
        owner, _, field = name.rpartition(".")
        if field == "words" and isinstance(step.get_submodule(owner), Int4Matrix):
            value.dtype = ir.DataType.INT4
        graph.inputs.append(value)
    optimize_ir(model)
    if step.fused:
        _fuse_norms(graph)
    # torch notes the source lines of each node, with this machine's paths.
    for each in graph, *graph, *graph.inputs, *chain.from_iterable(node.outputs for node in graph):
        each.metadata_props.clear()
    return model


def _exported(step: Step, dynamic_shapes: bool) -> ir.Model:
    decoder, count = step.decoder, 2 if dynamic_shapes else 1
    cache = [decoder.norm.new_empty(step.cache_shape) for _ in step.inputs[2:]]
    tokens, positions = torch.zeros(1, count, dtype=torch.int32), torch.arange(count, dtype=torch.int32)
    length = torch.export.Dim("sequence", min=1, max=decoder.context_length)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists torchvision's absent operators
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            step.eval(),
            (tokens, positions, cache),
            input_names=step.inputs,
            output_names=step.outputs,
            opset_version=OPSET,
            dynamic_shapes=({1: length}, {0: length}, [None] * len(cache)) if dynamic_shapes else None,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model


def _fuse_norms(graph: ir.Graph) -> None:
    """Each norm becomes ONNX Runtime's own, together with the sum of the residual stream before it."""
    for norm in [node for node in graph if node.op_type == "RMSNormalization"]:
        x, gain = norm.inputs
        assert x is not None
        add = x.producer()
        if (
            add is None
            or add.op_type != "Add"
            or any(not each or each.shape != x.shape for each in add.inputs)
        ):
            norm.op_type = "SimplifiedLayerNormalization"
            continue
        fused = ir.node(
            "SkipSimplifiedLayerNormalization",
            [*add.inputs, gain],
            {"epsilon": norm.attributes["epsilon"]},
            domain=ORT_DOMAIN,
            num_outputs=4,
        )
        normed, mean, deviation, total = fused.outputs
        ir.convenience.replace_nodes_and_values(
            graph, add, [norm, add], [fused], [norm.outputs[0], x], [normed, total]
        )
        mean.name = deviation.name = ""  # not computed
        graph.opset_imports[ORT_DOMAIN] = 1
