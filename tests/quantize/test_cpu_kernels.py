"""Each CPU kernel against its plain twin: as tensor expressions at many shapes, and compiled at a few."""

import pytest
import torch

from tests.references import relative_error
from torchchat.exporter.aoti.cpu_loops import cpu_backend
from torchchat.models.attention import cpu, reference
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.rule import AttentionRule
from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.matrix import Fusion, project_reference
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cpu import project, widening
from torchchat.quantize.plan import Plan, make_plan
from torchchat.quantize.recipe import Scheme, parse_recipe, resolve_settings

CONFIG = ModelConfig(64, 32, 64, 1, 2, 2, 16, 16, 1e-5, 1e4, tied_head=True)
FORMATS = {
    "bfloat16": None,
    "float16": None,
    "float32": None,
    "int8": Scheme(8, 0, True),
    "int8-7": Scheme(8, 7, True),
    "int8-32": Scheme(8, 32, True),
    "int4-32": Scheme(4, 32, False),
    "int4-256": Scheme(4, 256, False),
    "symmetric4": Scheme(4, 0, True),
    "symmetric4-6": Scheme(4, 6, True),
    "symmetric4-12": Scheme(4, 12, True),
    "a8w8": Scheme(8, 0, True, True),
    "a8w4dq": Scheme(4, 256, True, True),
}
TOKEN_COUNTS = (1, 2, 3, 4, 7, 9)


LEVELS = ("avx2", "avx512_vnni", "avx512_bf16")  # uncompiled, the kernels of each run on any host
ARITHMETICS = [(True, "avx2"), *((False, level) for level in LEVELS)]


def tolerance(name, precise):
    """bfloat16 rounds by up to 2^-8. Beside 4-bit codes, activations may get steps of 1/31 of their mean."""
    if precise:
        return 1e-4
    return 2**-6 if FORMATS[name] and FORMATS[name].bits == 4 else 2**-9


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def stored(name, values):
    plan = Plan(CONFIG, 16, "bfloat16" if FORMATS[name] else name, "cpu", {"layer": FORMATS[name]})
    matrix = plan._matrix("qkv", *values.shape)
    matrix.load_state_dict({field: matrix.arrange(each) for field, each in matrix.encode(values).items()})
    return matrix


def error(name, x, matrix, precise, level):
    actual = project(x, matrix, Fusion(), precise, level)
    return relative_error(actual, project_reference(x, matrix, Fusion())) / tolerance(name, precise)


@pytest.mark.parametrize(("precise", "level"), ARITHMETICS)
@pytest.mark.parametrize("name", FORMATS)
def test_products_agree_at_odd_sizes(name, precise, level):
    for rows, columns in (128, 512), (202, 288), (37, 75):
        matrix = stored(name, noise(rows, columns))
        for count in TOKEN_COUNTS:
            assert error(name, noise(count, columns), matrix, precise, level) < 1


@pytest.mark.parametrize("level", LEVELS)
def test_a_large_weight_leaves_the_other_groups_of_its_row_their_bits(level):
    x, values = noise(9, 512), noise(128, 512)
    x[:, 64:96], values[:, 70] = 0, 50
    assert error("int4-32", x, stored("int4-32", values), False, level) < 1


@pytest.mark.parametrize(("precise", "level"), ARITHMETICS)
@pytest.mark.parametrize("name", ["bfloat16", "int8", "int8-32", "int4-32"])
def test_a_matrix_is_widened_in_pieces(name, precise, level, monkeypatch):
    monkeypatch.setattr(widening, "_PIECE_BYTES", 10_000)
    matrix = stored(name, noise(202, 96))
    assert [len(widening.pieces(matrix, itemsize)) for itemsize in (1, 2)] == [2, 4]
    assert error(name, noise(9, 96), matrix, precise, level) < 1


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int8-32", "int4-256", "symmetric4"])
def test_sums_do_not_overflow_when_every_term_agrees(name):
    columns = 28672
    matrix = stored(name, -torch.ones(16, columns))
    one_outlier = torch.zeros(columns).index_fill(0, torch.tensor(5), 1e4)
    for token in torch.ones(columns), -torch.ones(columns), one_outlier:
        for count, level in [(1, "avx2"), *((9, level) for level in LEVELS)]:
            x = token.repeat(count, 1)
            actual = project(x, matrix, Fusion(), False, level)
            # Equal values all round one way, by more than noise would. An overflow is off by the whole sum.
            assert relative_error(actual, project_reference(x, matrix, Fusion())) < 0.05


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", FORMATS)
def test_zeros_give_zeros(name, level):
    values = noise(16, 64).index_fill(0, torch.tensor(3), 0)
    for count in TOKEN_COUNTS:
        x = noise(count, 64).index_fill(0, torch.tensor(0), 0)
        y = project(x, stored(name, values), Fusion(), False, level)
        assert y[0].count_nonzero() == 0
        assert y[:, 3].abs().max() < 1e-5


@pytest.mark.parametrize("name", ["int4-32", "symmetric4-12"])
def test_interleaved_rows_hold_what_plain_rows_do(name):
    values, scheme = noise(70, 100), FORMATS[name]
    matrix = stored(name, values)
    plain = IntegerMatrix(70, 100, matrix.packing, scheme.group_size, scheme.symmetric)
    plain.load_state_dict(plain.encode(values))
    for rows in slice(None), slice(5, 200), torch.tensor([69, 0, 17], dtype=torch.int32):
        assert torch.equal(matrix.dense(rows), plain.dense(rows))


@torch.no_grad()
@pytest.mark.parametrize("count", [1, 4, 9])
def test_compiled_products_agree(count):
    """The compiler vectorizes these loops itself, and int16 sums must wrap as they do in torch."""
    kinds = [(name, "avx2") for name in ("bfloat16", "int8", "int4-256")]
    kinds += [(name, "avx512_bf16") for name in ("int8", "int4-256", "a8w4dq") if count > 8]
    cases = [(name, stored(name, noise(200, 288)), level) for name, level in kinds]
    x = noise(count, 288)
    fusion = Fusion(noise(288).bfloat16(), 1e-5, noise(200).bfloat16(), residual=noise(count, 200))
    compiled = torch.compile(
        lambda x: [project(x, matrix, fusion, False, level) for _, matrix, level in cases],
        backend=cpu_backend,
        dynamic=False,
    )
    for (name, matrix, _), actual in zip(cases, compiled(x), strict=True):
        assert relative_error(actual, project_reference(x, matrix, fusion)) < tolerance(name, precise=False)


def test_int8_activations_are_rounded_for_each_token():
    x = noise(3, 64) * torch.tensor([[1.0], [100.0], [0.01]])
    steps = stored("a8w8", noise(4, 64)).operand(x) / (x.abs().amax(-1, keepdim=True) / 127)
    assert torch.allclose(steps, steps.round(), atol=1e-4)
    assert stored("int8", noise(4, 64)).operand(x) is x


@pytest.mark.parametrize(("recipe", "key"), [("mobile", "a8w4dq"), ('{"linear:a8w8": {}}', "a8w8")])
def test_int8_activations_reach_a_tied_head_and_are_refused_on_cuda(recipe, key):
    resolved, _ = resolve_settings(parse_recipe(recipe), "bf16", "cpu")
    assert make_plan(CONFIG, resolved, torch.device("cpu"), None).decoder(False).embedding.int8_activations
    with pytest.raises(TorchchatError, match=f"linear:{key} runs only on a CPU"):
        make_plan(CONFIG, resolved, torch.device("cuda"), None)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 16), (3, 3, 10), (4, 1, 64)])
@pytest.mark.parametrize(("start", "count"), [(0, 1), (19, 1), (0, 4), (17, 3), (0, 20), (6, 9)])
def test_attention_agrees_and_writes_only_its_own_positions(heads, kv_heads, head_dim, start, count):
    qkv = noise(count, (heads + 2 * kv_heads) * head_dim)
    rule = AttentionRule(noise(1, 20, head_dim), head_dim**-0.5)
    positions = torch.arange(start, start + count, dtype=torch.int32)[None]
    placement = Placement(positions, torch.ones(1, dtype=torch.int32))
    ours, theirs = (LayerCache(*noise(2, 2, kv_heads, 20, head_dim)) for _ in range(2))
    expected = reference.attend(qkv, rule, placement, theirs)
    assert relative_error(cpu.attend(qkv, rule, placement, ours), expected) < 1e-5
    torch.testing.assert_close(ours, theirs)
