"""Between them, these families use all of the decoder's mathematics."""

import pytest
import torch

from tests.references import logits_in_pieces, relative_error, some_tokens, transformers_logits
from tests.tiny_models import save_tiny_model
from torchchat.runner.api import load

TOKENS = some_tokens(64)
ENDS = [3, 4, 30, 31, 33, 62, 63, 64]


def errors(folder, model):
    expected = transformers_logits(folder, TOKENS)[torch.tensor(ENDS) - 1]
    return relative_error(logits_in_pieces(model.engine.backend, TOKENS, ENDS), expected)


@pytest.mark.parametrize(("family", "batch"), [("gemma2", 2), ("gemma3_text", 1), ("granite", 1)])
def test_an_artifact_gives_transformers_logits_past_the_window(family, batch, device, exported, tmp_path):
    if (family, device) == ("granite", "cpu"):
        pytest.skip("test_artifact.py exports it, for an older CPU")
    folder, dynamic = save_tiny_model(family, tmp_path / family), family == "gemma2"
    model = load(exported(folder, device=device, dtype="fp32", max_batch_size=batch, dynamic_shapes=dynamic))
    assert errors(folder, model) < 1e-5
    if dynamic:
        ids, positions = (model.engine.backend.integers(each) for each in ([TOKENS], range(64)))
        logits = model.engine.backend.stock.plain_callable(ids, positions)[0]
        assert relative_error(logits, transformers_logits(folder, TOKENS)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "granite", "smollm3"])
def test_the_16_bit_kernels_are_as_close_as_eager(family, exported, tmp_path):
    folder = save_tiny_model(family, tmp_path / family)
    eager = errors(folder, load(folder, device="cuda", dtype="bf16"))
    assert errors(folder, load(exported(folder, device="cuda", dtype="bf16", max_batch_size=4))) < 1.2 * eager
