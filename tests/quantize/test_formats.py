import pytest
import torch

from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.packings import packing_for


@pytest.mark.parametrize("layout", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric"),
    [(8, 0, True), (8, 8, True), (8, 100, True), (4, 0, True), (4, 8, True), (4, 32, False), (4, 256, False)],
)
def test_every_value_is_stored_to_within_half_a_step(layout, bits, group_size, symmetric):
    values = torch.randn(16, 288, generator=torch.Generator().manual_seed(0))
    values[0], values[1], values[2], values[3] = 0, 1e-20, 3, values[3].abs() + 5
    matrix = IntegerMatrix(16, 288, packing_for(layout, bits, group_size), group_size, symmetric)
    matrix.load_state_dict(matrix.encode(values), assign=True)
    for first in range(0, 288, group_size or 288):
        group = slice(first, first + (group_size or 288))
        largest = values[:, group].abs().amax(1, keepdim=True)
        half_step = largest / (2**bits - (2 if symmetric else 1)) + 1e-7
        assert ((matrix.dense() - values)[:, group].abs() <= 1.01 * half_step).all()
    assert torch.equal(matrix.dense(torch.tensor([9, 2])), matrix.dense()[[9, 2]])
