import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.references import relative_error
from tests.triton_device import DEVICE, HALF_DTYPES
from torchchat.models.matrix import Fusion, project_reference
from torchchat.quantize.formats.float8 import Float8Matrix
from torchchat.quantize.kernels.cuda import one_token, project
from torchchat.quantize.kernels.cuda.tiling import choose_tiling


@pytest.fixture(autouse=True)
def round_as_a_gpu_does(monkeypatch):
    """Triton's interpreter loses the carry when it rounds up to a power of two, and misreads subnormals."""
    original = interpreter._convert_float

    def convert(values, source, target, rounding):
        if source == tl.float8e4nv:
            return (
                torch.from_numpy(values)
                .view(torch.float8_e4m3fn)
                .float()
                .numpy()
                .astype(f"float{target.primitive_bitwidth}")
            )
        if target != tl.float8e4nv:
            return original(values, source, target, rounding)
        return torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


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


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_the_kernels_read_every_value_in_either_byte_of_a_word(tokens, dtype):
    values = torch.zeros(127 if tokens > 1 else 8, 64, device=DEVICE)
    values[:, 5] = 448
    chosen = every_value().view(2, -1).to(DEVICE)[:, :: 1 if tokens > 1 else 18]
    values[:, 3], values[:, 40] = chosen[0], chosen[1].flip(0)
    matrix = stored(values)
    for column in 3, 40:
        x = torch.zeros(tokens, 64, dtype=dtype, device=DEVICE)
        x[:, column] = 1
        y = project(x, matrix, Fusion(float32_output=True))
        torch.testing.assert_close(y, values[:, column].expand_as(y), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("gated", [None, "silu"])
def test_a_product_with_its_fusion_is_as_accurate_as_the_twin(gated, tokens, dtype):
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    x, matrix = random(tokens, 552), stored(random(38, 552) * random(38, 1) / 20)
    fusion = Fusion(scale=0.5, residual=random(tokens, 38))
    if gated:
        fusion = Fusion(1 + random(552) / 4, 1e-5, random(38), gated)
    wide = Fusion(**{k: v.double() if torch.is_tensor(v) else v for k, v in vars(fusion).items()})
    exact = wide.after(wide.before(x.double()) @ matrix.dense().double().T)
    twin, actual = project_reference(x, matrix, fusion), project(x, matrix, fusion)
    assert (actual.shape, actual.dtype) == (twin.shape, twin.dtype)
    two_lines = 0 if tokens == 1 and dtype != torch.float32 else 2**-9  # bfloat16's own precision
    assert relative_error(actual, exact) <= max(1.2 * relative_error(twin, exact), two_lines)


@pytest.mark.parametrize(("real_rows", "columns"), [(6144, 4096), (4096, 14336)])
def test_the_tilings_of_llama3_on_rows_that_they_do_not_divide(real_rows, columns, monkeypatch):
    tiling = choose_tiling(real_rows, columns, 8, columns, float8=True)
    monkeypatch.setattr(one_token, "choose_tiling", lambda *_: tiling)
    torch.manual_seed(0)
    x = torch.randn(1, columns, device=DEVICE).to(HALF_DTYPES[-1])
    matrix = stored(torch.randn(18, columns, device=DEVICE))
    y = project(x, matrix, Fusion(float32_output=True))
    assert relative_error(y, x.float() @ matrix.dense().T) < 1e-4
