"""Products for Inductor's C++ back end. Activations are float32, whatever the weights are stored in."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cpu import attend
from torchchat.models.decoder import Kernels
from torchchat.models.matrix import Fusion, Matrix


def project(x: Tensor, matrix: Matrix, fusion: Fusion) -> Tensor:
    x = fusion.before(x)
    values = matrix.dense().float()
    if statically_known_true(x.shape[0] == 1):
        return fusion.after((x * values).sum(-1)[None])
    return fusion.after(F.linear(x, values))


KERNELS = Kernels(project, attend, torch.float32)
