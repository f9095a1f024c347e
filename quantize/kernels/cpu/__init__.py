"""Products for Inductor's C++ back end. Activations are float32, whatever the weights are stored in."""

from functools import partial

from torch import Tensor, float32
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cpu import FEW_TOKENS, attend
from torchchat.models.decoder import Kernels
from torchchat.models.matrix import Fusion, Matrix, project_reference
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cpu import streamed, tiled


def project(x: Tensor, matrix: Matrix, fusion: Fusion, precise: bool = False) -> Tensor:
    """Unless `precise`, operands may be rounded about as coarsely as bfloat16 would round them."""
    if isinstance(matrix, IntegerMatrix) and matrix.packing.planes == 2:
        return project_reference(x, matrix, fusion)  # 4-bit groups that are no whole number of words
    x = matrix.operand(fusion.before(x))
    for count in 1, 2, 4, FEW_TOKENS:
        if statically_known_true(x.shape[0] <= count):
            return fusion.after(streamed.multiply(x, matrix, count, precise))
    return fusion.after(tiled.multiply_floats(x, matrix) if precise else tiled.multiply_integers(x, matrix))


KERNELS = Kernels(project, attend, float32)
PRECISE_KERNELS = Kernels(partial(project, precise=True), attend, float32)
