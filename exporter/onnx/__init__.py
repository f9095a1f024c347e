"""Exports a model as an ONNX file. See docs/onnx.md."""

from dataclasses import replace

import torch

from torchchat.exporter.order import Order
from torchchat.models.artifact.manifest import Manifest, Program, Target
from torchchat.models.artifact.payload import pack_payload
from torchchat.models.artifact.routes import ONNX
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import describe
from torchchat.quantize.recipe import canonical_dtype
from torchchat.quantize.weights import stored_tensors

_TARGETS = ("standard", "ort")
_DTYPES = {"cpu": ("float32",), "cuda": ("float16", "float32")}  # the fast one first


def settle(order: Order) -> Order:
    ONNX.require("onnx", "onnxscript")
    recipe, target = order.recipe, order.onnx_target or _TARGETS[0]
    if target not in _TARGETS:
        raise TorchchatError(f"--onnx-target is {target}, but must be {' or '.join(_TARGETS)}.")
    device_type = "cuda" if str(recipe.device).startswith("cuda") else "cpu"
    served = _DTYPES[device_type]
    if (dtype := canonical_dtype(recipe.dtype or "fast", served[0])) not in served:
        raise TorchchatError(
            f"An ONNX export for {device_type} computes in {' or '.join(served)}, not {dtype}. "
            f"Use --dtype {served[0]}, which also overrules a recipe's precision, "
            "and --quantize int8 for a smaller file."
        )
    for scheme in recipe.schemes:
        if scheme.floating or (scheme.int8_activations and device_type == "cuda"):
            raise TorchchatError(
                f"An ONNX export for {device_type} cannot hold {scheme.linear_key}. "
                f"Use linear:int{scheme.bits}."
            )
    order.require_one_sequence("An ONNX model")
    return replace(order, recipe=replace(recipe, dtype=dtype, device=device_type), onnx_target=target)


def export(source: ModelSource, order: Order) -> Manifest:
    # These import the extra, which `settle` has found by now.
    from torchchat.exporter.onnx.graph import trace
    from torchchat.exporter.onnx.step import Step
    from torchchat.exporter.onnx.writing import model_writer

    host, device_type = torch.device("cpu"), str(order.recipe.device)  # no GPU is needed
    with model_writer(order, source, order.first_plan(source, host)) as write:
        with torch.inference_mode():
            plan = replace(order.final_plan(source, host), device_type=device_type)
        step = Step(plan, fused=order.onnx_target == "ort")
        model = trace(step, order.dynamic_shapes)
        manifest = Manifest(
            describe(plan, source, order.recipe),
            source.text.describe(),
            Target(str(torch.__version__), device_type, "any", str(order.onnx_target)),
            (Program("stock", None if order.dynamic_shapes else 1, step.inputs, step.outputs),),
            None,
        )
        with torch.inference_mode():
            write(model, pack_payload(manifest, source.text), stored_tensors(step.decoder, source, host))
    return manifest
