"""Products for Inductor's C++ back end. Activations are float32, whatever the weights are stored in."""

from functools import partial

from torch import Tensor, float32
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cpu import FEW_TOKENS, attend
from torchchat.models.decoder import Kernels
from torchchat.models.machine.devices import cpu_instruction_set
from torchchat.models.matrix import Fusion, Matrix, project_reference
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cpu import onednn, streamed, tiled


def project(
    x: Tensor, matrix: Matrix, fusion: Fusion, precise: bool = False, instruction_set: str = "default"
) -> Tensor:
    """Unless `precise`, operands may be rounded about as coarsely as bfloat16 would round them."""
    if isinstance(matrix, IntegerMatrix) and matrix.packing.planes == 2:
        return project_reference(x, matrix, fusion)  # 4-bit groups that are no whole number of words
    x = matrix.operand(fusion.before(x))
    for count in 1, 2, 4, FEW_TOKENS:
        if statically_known_true(x.shape[0] <= count):
            return fusion.after(streamed.multiply(x, matrix, count, precise))
    if precise:
        return fusion.after(tiled.multiply_floats(x, matrix))
    if isinstance(matrix, IntegerMatrix) and (product := onednn.product_for(matrix, instruction_set)):
        return fusion.after(onednn.multiply(x, matrix, product))
    return fusion.after(tiled.multiply_integers(x, matrix))


def kernels(precise: bool) -> Kernels:
    """For this host, as an export is."""
    return Kernels(partial(project, precise=precise, instruction_set=cpu_instruction_set()), attend, float32)
