import pytest
import torch

from tests.references import relative_error
from tests.triton_device import DEVICE, HALF_DTYPES, ON_GPU
from torchchat.models.attention import cuda, reference
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.rule import AttentionRule, HeadNorms

CONTEXT = 300
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def run_both(positions, slots, heads, kv_heads, head_dim, dtype, softcap=None, variant=None, normed=False):
    torch.manual_seed(0)
    positions = torch.tensor(positions, dtype=torch.int32, device=DEVICE)
    placement = Placement(positions, torch.tensor(slots, dtype=torch.int32, device=DEVICE))
    qkv = torch.randn(positions.numel(), (heads + 2 * kv_heads) * head_dim, device=DEVICE).to(dtype)
    angles = torch.rand(2, CONTEXT, head_dim // 2, device=DEVICE) * 6
    variant = variant and torch.tensor(variant, dtype=torch.int32, device=DEVICE)
    rule = AttentionRule(torch.cat([angles.cos(), angles.sin()], dim=-1), 0.11, softcap, variant)
    cache = torch.randn(2, max(slots) + 1, kv_heads, CONTEXT, head_dim, device=DEVICE).to(dtype)
    for slot, row in zip(slots, positions, strict=True):
        if row[0] >= 0:  # what an earlier sequence left must not be read
            cache[:, slot, :, int(row[0]) :] = torch.nan
    real = positions.flatten() >= 0
    qkv[~real] = torch.nan
    norms = HeadNorms(*(torch.rand(2, head_dim, device=DEVICE) + 0.5).to(dtype), 0.1) if normed else None
    expected_cache = cache.clone()
    exact = norms.apply(qkv.float(), kv_heads) if normed else qkv.float()
    expected = reference.attend(exact, rule, placement, LayerCache(*expected_cache))
    actual = cuda.attend(qkv, rule, placement, LayerCache(*cache), norms)
    assert relative_error(actual[real], expected[real]) < TOLERANCE[dtype]
    assert actual.isfinite().all()
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert relative_error(cache.nan_to_num(), expected_cache.nan_to_num()) < TOLERANCE[dtype]


def step(*runs, padding=0):
    """The positions and slots of runs of `(slot, first position, rows)`. Padding names the last slot."""
    rows = [([first + index], slot) for slot, first, count in runs for index in range(count)]
    return zip(*rows, *[([-1], runs[-1][0])] * padding, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (3, 1, 64), (2, 2, 48)])
class TestAgainstTheTwin:
    @pytest.mark.parametrize("positions", [[[0], [64]], [[CONTEXT - 1], [1]]])
    def test_one_token_of_two_sequences(self, positions, heads, kv_heads, head_dim, dtype):
        run_both(positions, [2, 0], heads, kv_heads, head_dim, dtype)

    def test_a_prompt_from_the_start(self, heads, kv_heads, head_dim, dtype):
        run_both([list(range(70))], [1], heads, kv_heads, head_dim, dtype)

    def test_padding_at_the_end_of_the_context_writes_nothing(self, heads, kv_heads, head_dim, dtype):
        run_both([[*range(CONTEXT - 5, CONTEXT), *[-1] * 75]], [0], heads, kv_heads, head_dim, dtype)


@pytest.mark.parametrize("window", [1, 70, CONTEXT])
@pytest.mark.parametrize(
    "positions", [[[250]], [[3]], [[*range(40, 190), -1]]], ids=["late", "early", "prompt"]
)
def test_head_norms_a_window_a_second_rope_and_a_softcap_on_wide_heads(positions, window):
    run_both(positions, [1], 2, 1, 256, HALF_DTYPES[-1], softcap=1.5, variant=[1, window], normed=True)


@pytest.mark.parametrize(
    ("runs", "padding", "heads", "dtype"),
    [
        ([(1, CONTEXT - 4, 4)], 0, 4, HALF_DTYPES[-1]),
        ([(0, 0, 7)], 1, 3, torch.float32),
        ([(2, 126, 6), (0, 64, 1), (3, 0, 1), (1, 200, 5)], 3, 4, HALF_DTYPES[0]),
        (
            [(1, 70, 17), *((slot, slot * 15, 1) for slot in range(2, 17 if ON_GPU else 3))],
            0,
            1,
            HALF_DTYPES[-1],
        ),
    ],
    ids=["draft", "from the start", "mixed", "long run"],
)
def test_the_rows_of_a_step_see_those_before_them_in_their_slot(runs, padding, heads, dtype):
    run_both(*step(*runs, padding=padding), heads, 1, 48, dtype, normed=padding > 0)


@pytest.mark.parametrize("window", [2, 66])
def test_each_row_of_a_step_has_its_own_window(window):
    run_both(*step((1, 190, 6), (0, 63, 2)), 4, 1, 32, HALF_DTYPES[-1], softcap=1.5, variant=[1, window])
