import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.references import relative_error
from tests.triton_device import DEVICE, HALF_DTYPES, ON_GPU
from torchchat.models.matrix import Fusion, project_reference
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.formats.float8 import Float8Matrix
from torchchat.quantize.kernels.cuda import one_token, project
from torchchat.quantize.kernels.cuda.several import few_tokens, many_tokens
from torchchat.quantize.kernels.cuda.several.token_tiling import choose_blocks, choose_strips
from torchchat.quantize.kernels.cuda.tiling import choose_tiling
from torchchat.quantize.kernels.cuda.widening import widen
from torchchat.quantize.kernels.packings import packing_for

# bits, group size, symmetric
PACKED = [
    (8, 0, True),
    (8, 32, True),
    (8, 8, True),
    (4, 0, True),
    (4, 0, False),
    (4, 96, True),
    *((4, g, False) for g in (32, 64, 128, 256)),
]
FORMATS = [None, "fp8", *PACKED]
ROWS = 202 if ON_GPU else 22


def stored(rows, columns, form, dtype):
    torch.manual_seed(0)
    if form is None:
        matrix = FloatMatrix(rows, columns, dtype)
    elif form == "fp8":
        matrix = Float8Matrix(rows, columns)
    else:
        bits, group_size, symmetric = form
        matrix = IntegerMatrix(rows, columns, packing_for("cuda", bits, group_size), group_size, symmetric)
    matrix.load_state_dict(matrix.encode(torch.randn(rows, columns, device=DEVICE) * 0.05), assign=True)
    return matrix


def assert_as_accurate_as_the_twin(x, matrix, fusion, kept=slice(None)):
    wide = Fusion(**{k: v.float() if torch.is_tensor(v) else v for k, v in vars(fusion).items()})
    exact = project_reference(x.float(), matrix, wide)
    twin, actual = project_reference(x, matrix, fusion), project(x, matrix, fusion)
    assert (actual.shape, actual.dtype) == (twin.shape, twin.dtype)
    actual, twin, exact = actual[kept], twin[kept], exact[kept]
    assert relative_error(actual, exact) <= max(
        1.5 * relative_error(twin, exact), torch.finfo(x.dtype).eps / 2
    )


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 9])
class TestProducts:
    def test_norm_bias_and_gate_on_an_odd_width(self, tokens, form, dtype):
        fusion = Fusion(1 + random(576, dtype=dtype) / 4, 1e-5, random(ROWS, dtype=dtype), gated="silu")
        assert_as_accurate_as_the_twin(
            random(tokens, 576, dtype=dtype), stored(ROWS, 576, form, dtype), fusion
        )

    def test_residual_with_outliers_on_a_long_row(self, tokens, form, dtype):
        columns = 11008 if ON_GPU else 4352
        x = random(tokens, columns, dtype=dtype)
        x[:, [3, 2000]] *= 1000
        fusion = Fusion(residual=random(tokens, ROWS, dtype=dtype))
        assert_as_accurate_as_the_twin(x, stored(ROWS, columns, form, dtype), fusion)


@pytest.mark.parametrize(("bits", "group_size"), [(16, 0), (8, 0), (4, 128), (4, 32)])
@pytest.mark.parametrize(("real_rows", "columns"), [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_the_tilings_of_llama3_on_rows_that_they_do_not_divide(
    real_rows, columns, bits, group_size, monkeypatch
):
    tiling = choose_tiling(real_rows, columns * bits // 8, bits, group_size or columns)
    monkeypatch.setattr(one_token, "choose_tiling", lambda *_: tiling)
    dtype = HALF_DTYPES[-1]
    matrix = stored(ROWS, columns, None if bits == 16 else (bits, group_size, bits == 8), dtype)
    fusion = Fusion(residual=random(1, ROWS, dtype=dtype), upcoming=matrix)
    if real_rows > 4096:
        fusion = Fusion(
            1 + random(columns, dtype=dtype) / 4, 1e-5, gated="silu" if real_rows > 6144 else None
        )
    assert_as_accurate_as_the_twin(random(1, columns, dtype=dtype), matrix, fusion)


@pytest.mark.parametrize("tokens", [8, 32] if ON_GPU else [8])
@pytest.mark.parametrize("form", [None, (8, 0, True), (4, 128, False)], ids=str)
@pytest.mark.parametrize("real_rows", [4096, 6144, 28672])
def test_the_tilings_for_several_tokens_keep_a_padding_row_to_itself(real_rows, form, tokens, monkeypatch):
    real = {"ROWS": real_rows}
    monkeypatch.setattr(
        few_tokens, "choose_strips", lambda stored, normed: choose_strips(stored | real, normed)
    )
    monkeypatch.setattr(
        many_tokens, "choose_blocks", lambda stored, *rest: choose_blocks(stored | real, *rest)
    )
    dtype = HALF_DTYPES[-1]
    rows, columns = (512, 4096) if ON_GPU else (16, 2048)
    matrix, x = stored(rows, columns, form, dtype), random(tokens, columns, dtype=dtype)
    x[-1] = torch.nan
    fusion = Fusion(1 + random(columns, dtype=dtype) / 4, 1e-5, gated="silu", upcoming=matrix)
    assert_as_accurate_as_the_twin(x, matrix, fusion, kept=slice(-1))


def test_split_columns_keep_a_padding_row_to_itself():
    dtype = HALF_DTYPES[-1]
    matrix, x = stored(ROWS, 512, (4, 128, False), dtype), random(16, 512, dtype=dtype)
    clean = project(x, matrix, Fusion())
    x[-1] = torch.nan
    assert torch.equal(project(x, matrix, Fusion())[:-1], clean[:-1])


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("size", [2e4, 1e-4])
def test_the_fused_norm_keeps_float16_in_range(size, tokens):
    x = (torch.rand(tokens, 512, device=DEVICE) * size).half()
    fusion = Fusion(
        torch.full([512], 20 if size > 1 else 0.01, device=DEVICE).half(), 1e-6, float32_output=True
    )
    assert_as_accurate_as_the_twin(x, stored(ROWS, 512, None, torch.float16), fusion)


@pytest.mark.parametrize("form", PACKED, ids=str)
def test_widening_gives_the_stored_values(form):
    matrix = stored(ROWS, 288, form, torch.float32)
    torch.testing.assert_close(widen(matrix, torch.float32), matrix.dense(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("tokens", [1, 4, 16])
def test_gelu_and_a_scale(tokens):
    dtype = HALF_DTYPES[-1]
    fusion = Fusion(gated="gelu_tanh", scale=0.22, residual=random(tokens, ROWS // 2, dtype=dtype) / 10)
    assert_as_accurate_as_the_twin(random(tokens, 512, dtype=dtype), stored(ROWS, 512, None, dtype), fusion)


def test_every_kernel_compiles_and_only_hopper_chains(tmp_path):
    shared_bytes = {80: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 take sm_80's code, with this much room
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}

    def compile_for(generation):
        command = [sys.executable, "-m", "tests.quantize.compile_kernels", str(generation)]
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)

    with ThreadPoolExecutor() as pool:
        for generation, output in zip(shared_bytes, pool.map(compile_for, shared_bytes), strict=True):
            kernels = [json.loads(line) for line in output.splitlines()]
            assert len({kernel["name"] for kernel in kernels}) == 13
            for kernel in kernels:
                assert kernel["shared_bytes"] <= shared_bytes[generation]
                assert kernel["chains"] == (generation == 90 and kernel["name"].startswith("chained_"))
