"""Products on a GPU: which kernel serves which format and number of tokens."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from torchchat.models.attention.cuda import attend
from torchchat.models.decoder import Kernels
from torchchat.models.matrix import Fusion, Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cuda import float8, one_token
from torchchat.quantize.kernels.cuda.output_norm import add_normed
from torchchat.quantize.kernels.cuda.several import few_tokens, many_tokens
from torchchat.quantize.kernels.cuda.widening import widen


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    if has_static_value(x.shape[0]):
        if x.shape[0] == 1 and one_token.serves(x, matrix):
            return one_token.project(x, matrix, fusion)
        if few_tokens.serves(x, matrix):
            return few_tokens.project(x, matrix, fusion)
        if many_tokens.serves(x, matrix):
            return many_tokens.project(x, matrix, fusion)
    if float8.serves(x, matrix):
        return float8.project(x, matrix, fusion)
    dense = widen(matrix, x.dtype) if isinstance(matrix, IntegerMatrix) else matrix.dense()
    return fusion.after(F.linear(fusion.before(x), dense))


KERNELS = Kernels(project, attend, attend_normed=attend, add_normed=add_normed)
