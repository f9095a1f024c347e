"""ONNX operators as calls that torch can trace. They compute nothing: they only become nodes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

OPSET = 23  # the first with Attention, RotaryEmbedding and RMSNormalization
ORT_DOMAIN = "com.microsoft"


def operator(
    name: str, inputs: Sequence[Tensor | None], like: Tensor, shape: Sequence[int] = (), **attributes: Any
) -> Tensor:
    """The output has the dtype of `like`, and its shape unless another is given."""
    version = 1 if name.startswith(ORT_DOMAIN) else OPSET
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=like.dtype, shape=shape or like.shape, version=version
    )


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return operator("RMSNormalization", [x, gain], x, axis=-1, epsilon=eps)
