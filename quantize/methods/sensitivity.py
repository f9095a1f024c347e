"""Estimates the KL divergence that rounding each matrix alone would cause.

To second order it is half the mean square of the change in a drawn token's log-probability. Each token's
rounding error is added to its product with a weight of zero, and that weight's gradient is the change.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.matrix import Fusion, Matrix, project_reference
from torchchat.models.progress import track
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.methods.calibrated import CalibratedSource
from torchchat.quantize.methods.layerwise import Layerwise
from torchchat.quantize.methods.probe import importance_of

_SAMPLES, _LENGTH = 6, 128  # A ranking needs far less text than GPTQ does.


@torch.inference_mode(False)
def sensitivities(
    matrices: Mapping[str, IntegerMatrix], source: CalibratedSource, device: torch.device
) -> dict[str, float]:
    tokens = source.samples()[:_SAMPLES, :_LENGTH]
    importance: dict[str, Tensor] = {}
    errors: dict[str, Tensor] = {}  # of the matrices that are held
    dials: dict[str, Tensor] = {}  # [tokens, 1]
    estimates = dict.fromkeys(matrices, 0.0)

    def project(name: str, x: Tensor, exact: Matrix, fusion: Fusion) -> Tensor:
        if name not in matrices:
            return project_reference(x, exact, fusion)
        normed = fusion.before(x).detach()
        if not x.requires_grad:
            importance[name] = importance_of(normed)
            return project_reference(x, exact, fusion)
        if name not in errors:
            matrix = matrices[name]
            rounded = matrix.quantize(exact.dense(), None if matrix.method == "nearest" else importance[name])
            errors[name] = rounded.values()[:, : matrix.columns].sub_(exact.dense())
        dials[name] = x.new_zeros(len(x), 1, requires_grad=True)
        added = dials[name] * F.linear(normed, errors[name])
        return project_reference(
            x, exact, replace(fusion, bias=added if fusion.bias is None else added + fusion.bias)
        )

    def backward(x: Tensor, output: Tensor, gradient: Tensor) -> Tensor:
        earlier, *changes = torch.autograd.grad(output, [x, *dials.values()], gradient)
        for name, change in zip(dials, changes, strict=True):
            estimates[name] += float(change.square().sum()) / 2 / tokens.numel()
        dials.clear()
        return earlier

    model = Layerwise(source, device, tokens.shape[1], project)
    layers = range(source.config.layers)
    inputs = [model.embed(tokens)]
    for layer in track(layers, "Probing activations"):
        inputs.append(model.advance(layer, inputs[-1]))

    importance[model.head_name] = importance_of(model.head_input(inputs[-1]))
    with torch.enable_grad():
        with model.holding("norm", model.head_name):
            x = inputs.pop().requires_grad_()
            logits = model.decoder.logits(x)
            gradients = backward(x, logits, _drawn_gradient(logits.detach())).split(model.length)
        for layer in track(layers[::-1], "Weighing matrices"):
            errors.clear()
            with model.holding(f"blocks.{layer}"):
                # A sample at a time, since autograd must see no second write to a cache.
                samples = [x.detach().requires_grad_() for x in inputs.pop().split(model.length)]
                gradients = tuple(
                    backward(x, model.block(layer, x), gradient)
                    for x, gradient in zip(samples, gradients, strict=True)
                )
    return estimates


def _drawn_gradient(logits: Tensor) -> Tensor:
    """Of the log-probability of a token that is drawn from `logits` themselves, but for its sign."""
    probabilities = logits.softmax(-1).nan_to_num_(1)
    drawn = torch.multinomial(probabilities, 1, generator=torch.Generator(logits.device).manual_seed(0))
    return probabilities.scatter_add_(1, drawn, -torch.ones_like(drawn, dtype=logits.dtype))
