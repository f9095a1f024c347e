import gguf
import pytest
import torch

from torchchat.models.errors import TorchchatError
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.packings import packing_for
from torchchat.quantize.methods.gptq import Hessian, round_compensating


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matrix_for(values, bits=4, group_size=32, symmetric=False, layout="cpu"):
    return IntegerMatrix(*values.shape, packing_for(layout, bits, group_size), group_size, symmetric)


def correlated_inputs(tokens, columns):
    """With a few loud columns, and one that is always zero."""
    x = normal(tokens, 24, seed=1) @ normal(24, columns, seed=2) + normal(tokens, columns, seed=3)
    x[:, ::50] *= 10
    x[:, 7] = 0
    return x


@pytest.mark.parametrize(("kind", "bits", "group_size"), [("Q4_0", 4, 64), ("Q4_1", 4, 32), ("Q8_0", 8, 32)])
def test_a_search_beats_ggufs_format_of_as_many_bytes(kind, bits, group_size):
    values, x = normal(64, 256), correlated_inputs(256, 256)
    form = gguf.GGMLQuantizationType[kind]
    packed = gguf.quantize(values.numpy(), form)
    matrix = matrix_for(values, bits, group_size, symmetric=bits == 8)
    assert sum(tensor.nbytes for tensor in matrix.parameters()) == packed.nbytes
    ours, theirs = matrix.quantize(values, x.square().mean(0)).values(), gguf.dequantize(packed, form)
    assert (x @ (ours - values).T).square().sum() < 0.7 * (
        x @ (torch.tensor(theirs) - values).T
    ).square().sum()


@pytest.mark.parametrize("layout", ["cpu", "cuda"])
@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (4, True), (8, True)])
def test_a_search_survives_odd_groups_and_leaves_what_kernels_count_on(layout, bits, symmetric):
    values, importance = normal(16, 200), normal(200, seed=1).mul(8).exp()
    values[0], values[1], values[2], values[3], values[4, 0] = 0, 1e-20, 3, values[3].abs() + 50, 1e4
    importance[32:64], importance[64] = 0, torch.nan
    matrix = matrix_for(values, bits, 32, symmetric, layout)
    searched, nearest = matrix.quantize(values, importance), matrix.quantize(values)
    assert (searched.scales > 0).all() and (symmetric or (searched.zeros.abs() <= 9).all())
    misses = (searched.values()[:, :200] - values).abs()
    assert (misses <= 2 * nearest.scales.expand_as(nearest.codes).flatten(1)[:, :200]).all()


@pytest.mark.parametrize("symmetric", [False, True])
def test_gptq_gives_the_codes_of_its_definition(symmetric):
    """After each column, the others move to the least-squares optimum, found here with a whole inverse."""
    values, x = normal(8, 600), correlated_inputs(300, 600)
    matrix, hessian = matrix_for(values, symmetric=symmetric), Hessian(x, damping=0.1)
    grid = matrix.quantize(values).grid
    codes = round_compensating(matrix, values, grid, hessian).codes.flatten(1)

    products = x.double().T @ x.double()
    energy = products.diagonal()
    inverse = (products + torch.diag(0.1 * energy + 0.01 * energy.median())).inverse()
    remaining = values.double()
    for column in energy.argsort(descending=True).tolist():
        scale, zero = grid.scales[:, column // 32, 0], 0 if symmetric else grid.zeros[:, column // 32, 0]
        step = (remaining[:, column] / scale + zero).clamp(-8, 7)
        assert ((codes[:, column] - step).abs() <= 0.501).all()
        error = remaining[:, column] - (codes[:, column].double() - zero) * scale
        spread = inverse[column] / inverse[column, column]
        remaining, inverse = remaining - error.outer(spread), inverse - inverse[column].outer(spread)


def test_activations_that_overflow_are_refused():
    with pytest.raises(TorchchatError, match="infinite"):
        Hessian(torch.full((4, 4), torch.inf), None)
