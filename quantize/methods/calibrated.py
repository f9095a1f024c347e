"""Quantizes a model on calibration text, a layer at a time.

A matrix is rounded when its product is asked for, so it sees the inputs that the rounded ones before it give.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.machine.devices import free_memory
from torchchat.models.machine.resources import require_room
from torchchat.models.matrix import Fusion, Matrix
from torchchat.models.progress import track
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.methods.gptq import Hessian, round_compensating
from torchchat.quantize.methods.layerwise import Layerwise
from torchchat.quantize.methods.probe import importance_of
from torchchat.quantize.methods.rounding import Quantized, stack_rows

_TOKENS_AT_ONCE = 1024
_SLAB_VALUES = 1 << 27  # of a head, rounded at once
_BALANCE = 0.12  # the power of a channel's energy, over that of its weights, by which it is scaled


@dataclass(frozen=True, kw_only=True)
class CalibratedSource(ModelSource):
    """A model with the text that it is to be quantized on."""

    samples: Callable[[], Tensor]  # int32 [samples, length]. Making them may take minutes.
    damping: float | None = None

    @staticmethod
    def of(source: ModelSource) -> "CalibratedSource":
        assert isinstance(source, CalibratedSource), "pass the source through runner.calibration first"
        return source


def require_calibration_memory(source: ModelSource, device: torch.device, tokens: int) -> None:
    width, mlp_width = source.config.width, source.config.mlp_width
    values = tokens * (8 * width + 3 * mlp_width) + 3 * mlp_width**2 + 12 * width * mlp_width
    remedy = 'Lower the calibration\'s "samples" or "length".'
    require_room(4 * values, free_memory(device), f"memory on {device} to calibrate a layer", remedy)


def calibrated_values(
    matrices: Mapping[str, IntegerMatrix], source: CalibratedSource, device: torch.device
) -> Iterator[tuple[str, Quantized]]:
    """Each of `matrices` by its own method. All others count as exact."""
    tokens = source.samples()
    rounder = _Rounder(matrices, source)
    model = Layerwise(source, device, tokens.shape[1], rounder.project)
    hidden = model.embed(tokens)
    for layer in track(range(source.config.layers), "Calibrating"):
        hidden = model.advance(layer, hidden)
        while rounder.finished:
            yield rounder.finished.popitem()
    if (name := model.head_name) in matrices:
        x = model.head_input(hidden)
        with model.holding(name):
            head = model.decoder.embedding if model.decoder.head is None else model.decoder.head
            yield name, rounder.round(matrices[name], head.dense(), x)


class _Rounder:
    def __init__(self, matrices: Mapping[str, IntegerMatrix], source: CalibratedSource) -> None:
        self.matrices, self.source = matrices, source
        self.finished: dict[str, Quantized] = {}

    def project(self, name: str, x: Tensor, exact: Matrix, fusion: Fusion) -> Tensor:
        x, values = fusion.before(x), exact.dense().float()
        if matrix := self.matrices.get(name):
            if matrix.method == "gptq" and name.endswith(".down"):
                x, values = self._balance(name.removesuffix("down") + "gate_up", x, values)
            self.finished[name] = self.round(matrix, values, x)
            values = self.finished[name].values()[:, : matrix.columns]
        return _multiply(x, values, fusion)

    def round(self, matrix: IntegerMatrix, values: Tensor, x: Tensor) -> Quantized:
        importance = importance_of(x)
        if matrix.method != "gptq":
            return matrix.quantize(values, importance)
        hessian = Hessian(x, self.source.damping)
        return stack_rows(
            [
                round_compensating(matrix, slab.float(), matrix.quantize(slab, importance).grid, hessian)
                for slab in values.split(max(1, _SLAB_VALUES // matrix.columns))
            ]
        )

    def _balance(self, gate_up_name: str, x: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the MLP's loudest channels finer steps in `down`, by moving a factor there from `up`.

        Each row of `up` has scales of its own, so it gives the factor up at no cost.
        """
        gate_up = self.finished.get(gate_up_name)
        if gate_up is None or self.source.config.mlp_bias:
            return x, values
        factors = (importance_of(x) / importance_of(values)) ** _BALANCE
        factors = (factors / factors.nanmedian()).nan_to_num(1).clamp(0.25, 4)
        up_scales = gate_up.scales[len(factors) :]
        up_scales.copy_((up_scales / factors[:, None, None]).clamp(min=2.0**-24))
        return x / factors, values * factors


def _multiply(x: Tensor, values: Tensor, fusion: Fusion) -> Tensor:
    """The product of normed `x`, a few tokens at a time, since a gate's input is twice its output."""
    parts = []
    for first in range(0, len(x), _TOKENS_AT_ONCE):
        tokens = slice(first, first + _TOKENS_AT_ONCE)
        residual = None if fusion.residual is None else fusion.residual[tokens]
        parts.append(replace(fusion, residual=residual).after(F.linear(x[tokens], values)))
    return torch.cat(parts)
