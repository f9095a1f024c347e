import pytest
import torch

from tests.references import relative_error
from torchchat.quantize.float8 import Float8Matrix


def stored(values):
    matrix = Float8Matrix(*values.shape)
    encoded = matrix.encode(values)
    assert {name: (t.shape, t.dtype) for name, t in encoded.items()} == {
        name: (t.shape, t.dtype) for name, t in matrix.named_parameters()
    }
    matrix.load_state_dict(encoded, assign=True)
    return matrix


def every_value():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return values[values.isfinite()]


def test_every_e4m3_value_is_kept_whatever_the_size_of_its_row():
    values = every_value() * torch.tensor([[1.0], [2.0**-20], [0.0]])
    matrix = stored(values)
    assert torch.equal(matrix.dense(), values)
    assert torch.equal(matrix.dense(torch.tensor([1, 0], dtype=torch.int32)), values[[1, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_keep_three_bits_of_mantissa(dtype):
    torch.manual_seed(0)
    values = torch.randn(8, 200).to(dtype)
    torch.testing.assert_close(stored(values).dense(), values.float(), rtol=2**-4, atol=1e-5)


def test_only_a_prompt_has_its_activations_rounded():
    torch.manual_seed(0)
    matrix, x = Float8Matrix(1, 64), torch.randn(33, 64)
    assert torch.equal(matrix.operand(x[:32]), x[:32])
    assert 0.01 < relative_error(matrix.operand(x), x) < 0.04
