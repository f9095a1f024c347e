"""Products on a GPU: which kernel serves which format and number of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from torchchat.models.attention.cuda import attend
from torchchat.models.decoder import Kernels
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cuda import one_token
from torchchat.quantize.kernels.cuda.widening import multiply_packed, widen

# Past this, writing the widened matrix out for cuBLAS costs less than a slower product.
_MOST_TOKENS_PACKED = 128


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    tokens = x.shape[0]
    if statically_known_true(tokens == 1) and one_token.serves(x, matrix):
        return one_token.project(x, matrix, fusion)
    x = fusion.before(x)
    if not isinstance(matrix, IntegerMatrix):
        return fusion.after(F.linear(x, matrix.dense()))
    if has_static_value(tokens) and tokens <= _MOST_TOKENS_PACKED and x.dtype != torch.float32:
        return fusion.after(multiply_packed(x, matrix)).to(
            torch.float32 if fusion.float32_output else x.dtype
        )
    return fusion.after(F.linear(x, widen(matrix, x.dtype)))


KERNELS = Kernels(project, attend)
