"""Products for Inductor's C++ back end. Activations are float32, whatever the weights are stored in."""

from torch import Tensor, float32
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cpu import FEW_TOKENS, attend
from torchchat.models.decoder import Kernels
from torchchat.models.matrix import Fusion, Matrix, project_reference
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.interleaved import InterleavedMatrix
from torchchat.quantize.kernels.cpu import streamed, tiled


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    if (
        isinstance(matrix, IntegerMatrix)
        and matrix.packing.bits == 4
        and not isinstance(matrix, InterleavedMatrix)
    ):
        return project_reference(x, matrix, fusion)  # a group that is no whole number of words
    x = fusion.before(x)
    for count in 1, FEW_TOKENS:
        if statically_known_true(x.shape[0] <= count):
            return fusion.after(streamed.multiply(x, matrix, count))
    return fusion.after(tiled.multiply(x, matrix))


KERNELS = Kernels(project, attend, float32)
