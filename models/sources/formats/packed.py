"""GPTQ and AWQ checkpoints, which pack a matrix's codes and zero points into 32-bit words."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object
from torchchat.models.sources.formats.stored import ALL_ROWS, FLOAT_KINDS, Codes, Int4, Rows, Stored
from torchchat.models.sources.shards import QUANTIZER_FILES

_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
_AWQ_FIELDS = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # where in a word each of eight neighbours lies


def unpack_matrices(tensors: dict[str, Stored], folder: Path) -> dict[str, Stored]:
    """Replaces each module's qweight, qzeros, scales and g_idx with the weight that they stand for."""
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    if not modules:
        return tensors
    layout, bits, group_size = _read_settings(folder)
    tensors = dict(tensors)
    for module in modules:
        try:
            parts = [tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales")]
            matrix = _Matrix(layout, bits, group_size, tensors.pop(f"{module}.g_idx", None), *parts)
            tensors[f"{module}.weight"] = matrix.stored()
        except (KeyError, ValueError) as error:
            raise TorchchatError(
                f"The tensors of {module} in {folder} do not make a {bits}-bit matrix as its quantization "
                f"settings describe ({error}). Download the model again."
            ) from error
    return tensors


def _read_settings(folder: Path) -> tuple[str, int, int]:
    config = folder / "config.json"
    settings: Any = read_json_object(config).get("quantization_config") if config.is_file() else None
    for name, method in QUANTIZER_FILES.items():
        if settings is None and (folder / name).is_file():
            settings = {"quant_method": method} | read_json_object(folder / name)
    if not isinstance(settings, Mapping):
        raise TorchchatError(
            f"The weights in {folder} are packed, but no config.json there has a quantization_config. "
            "Put the model's own beside them."
        )
    method = str(settings.get("quant_method")).lower()
    layouts = _LAYOUTS.get(method, ("",))
    named = (settings.get(key) for key in ("checkpoint_format", "format", "version"))
    layout = next((name.lower() for name in named if isinstance(name, str)), layouts[0])
    bits = settings.get("bits", settings.get("w_bit"))
    group_size = settings.get("group_size", settings.get("q_group_size"))
    for key, value, supported in (
        ("quant_method", method, method in _LAYOUTS),
        ("format", layout, layout in layouts),
        ("bits", bits, type(bits) is int and bits in ((4,) if method == "awq" else (2, 3, 4, 8))),
        ("group_size", group_size, type(group_size) is int and (group_size > 0 or group_size == -1)),
        ("zero_point", False, settings.get("zero_point") is not False),
        *((key, settings.get(key), not settings.get(key)) for key in ("dynamic", "is_marlin_format")),
    ):
        if not supported:
            raise TorchchatError(
                f"{folder}: the quantization setting {key} = {reprlib.repr(value)} is not supported. "
                "Use plain GPTQ, AWQ's 4-bit GEMM version, or the 16-bit model with --quantize."
            )
    return layout, bits, group_size


@dataclass(frozen=True)
class _Matrix:
    """The file holds the transpose: GPTQ packs its inputs, AWQ its outputs, and both the zeros' outputs."""

    layout: str
    bits: int
    group_size: int  # -1: a whole row
    groups: Stored | None  # of each input
    words: Stored
    zeros: Stored
    scales: Stored

    def stored(self) -> Stored:
        awq = self.layout == "gemm"
        (packed_inputs, _), (groups, outputs) = self.words.shape, self.scales.shape
        inputs = packed_inputs if awq else packed_inputs * 32 // self.bits
        group_size = inputs if self.group_size == -1 else self.group_size
        packed_outputs = outputs * self.bits // 32
        if (
            (self.words.kind, self.zeros.kind) != ("I32", "I32")
            or self.scales.kind not in FLOAT_KINDS.values()
            or self.words.shape[1] != (packed_outputs if awq else outputs)
            or self.zeros.shape != (groups, packed_outputs)
            or groups != -(-inputs // group_size)
        ):
            raise ValueError("their shapes or types differ")
        in_order = torch.arange(inputs) // group_size
        group_of = self.groups.read(ALL_ROWS).long() if self.groups else in_order
        if group_of.shape != (inputs,) or group_of.min() < 0 or group_of.max() >= groups:
            raise ValueError("g_idx is out of range")

        def read(rows: Rows) -> Tensor:
            codes, scales, zeros = self._read(rows)
            return (codes - zeros[:, group_of]) * scales.float()[:, group_of]

        def read_codes(rows: Rows) -> Codes:
            codes, scales, zeros = self._read(rows)
            return Codes((codes - 8).to(torch.int8), scales.half(), (zeros - 8).half())

        obstacle = self._obstacle(torch.equal(group_of, in_order))
        return Stored(
            self.words.file,
            (outputs, inputs),
            ("AWQ" if awq else "GPTQ") + obstacle,
            read,
            quantized=True,
            int4=None if obstacle else Int4(group_size, read_codes),
        )

    def _obstacle(self, groups_in_order: bool) -> str:
        """What keeps these values out of our int4 format."""
        if self.bits != 4:
            return f" in {self.bits} bits"
        if not groups_in_order:
            return " with act-order"
        if self.scales.kind != "F16":
            scales = self.scales.read(ALL_ROWS)
            if not torch.equal(scales.half().to(scales.dtype), scales):
                return " with scales beyond fp16"
        return ""

    def _read(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Those outputs' unsigned codes, scales and zeros."""
        words = self.words.read(ALL_ROWS)
        if self.layout == "gemm":
            codes = _unpack(words, self._fields(rows), self.bits).T
        else:
            codes = _unpack(words[:, rows].T, torch.arange(len(words) * 32 // self.bits), self.bits)
        return codes, self.scales.read(ALL_ROWS)[:, rows].T, self._zeros(rows)

    def _zeros(self, rows: Rows) -> Tensor:
        zeros = _unpack(self.zeros.read(ALL_ROWS), self._fields(rows), self.bits).T
        # GPTQ's first version stores each zero less one.
        return (zeros + 1) % (1 << self.bits) if self.layout == "gptq" else zeros

    def _fields(self, rows: Rows) -> Tensor:
        outputs = torch.arange(self.scales.shape[1])[rows]
        return outputs // 8 * 8 + _AWQ_FIELDS[outputs % 8] if self.layout == "gemm" else outputs


def _unpack(words: Tensor, fields: Tensor, bits: int) -> Tensor:
    """Those fields of each row of int32 words, which is a stream of bits from the lowest up."""
    data = words.contiguous().view(torch.uint8)
    byte, shift = fields * bits // 8, (fields * bits % 8).to(torch.int16)
    window = data[:, byte].to(torch.int16)
    if 8 % bits:  # A field may reach into the next byte.
        window |= F.pad(data, (0, 1))[:, byte + 1].to(torch.int16) << 8
    return (window >> shift) & (1 << bits) - 1
