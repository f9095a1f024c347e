import numpy as np
import pytest
import torch

from tests.triton_device import DEVICE, ON_GPU
from torchchat.models.sampling import cuda, host
from torchchat.models.sampling.row import Row
from torchchat.models.sampling.settings import NOT_FINITE, Sampling, noise_key
from torchchat.models.sampling.state import DeviceRows

VOCAB_SIZES = [300, 49152, 128256] if ON_GPU else [1100]
DRAWS = 40 if ON_GPU else 1
PROMPT = list(range(0, 300, 2))


@pytest.fixture(autouse=True)
def few_programs_for_the_interpreter(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(cuda, "_BLOCKS_PER_PROGRAM", 128)


def prepared(vocab_size, sampling, key):
    rows = DeviceRows(1, vocab_size, 256, DEVICE)
    seen = np.isin(np.arange(vocab_size), PROMPT)
    rows.load([Row(0, len(PROMPT) - 1, 0, sampling, key, seen)])
    return rows.state


def drawn(state):
    state.positions.cpu()  # waits for the GPU
    return state.drawn.numpy()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=0, repetition_penalty=3),
        Sampling(temperature=30, top_k=3),
        Sampling(temperature=2, top_k=0),
        Sampling(temperature=2, top_k=0, top_p=0.5),
        Sampling(temperature=9, top_k=700, top_p=0.02),
        Sampling(temperature=9, top_k=0, min_p=0.7, repetition_penalty=1.3),
    ],
)
def test_draws_what_the_host_draws(vocab_size, sampling):
    torch.manual_seed(1)
    key = noise_key(5, 1)
    state = prepared(vocab_size, sampling, key)
    seen = np.zeros(vocab_size, dtype=bool)
    seen[PROMPT] = True
    for position in range(len(PROMPT) - 1, len(PROMPT) - 1 + DRAWS):
        logits = torch.randn(1, vocab_size) * 3 - 4
        expected = host.draw(logits[0].numpy(), seen, sampling, key, position)
        seen[expected] = True
        cuda.draw(logits.to(DEVICE), state)
        assert drawn(state)[0, position] == int(state.tokens) == expected
        assert int(state.positions) == position + 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_reports_logits_that_are_not_finite_and_feeds_a_real_token(value):
    state = prepared(300, Sampling(top_p=0.9), (1, 2))
    logits = torch.randn(1, 300, device=DEVICE)
    logits[0, 77] = value
    cuda.draw(logits, state)
    assert drawn(state)[0, len(PROMPT) - 1] == NOT_FINITE
    assert 0 <= int(state.tokens) < 300


def test_each_row_has_its_own_settings_and_padding_draws_nothing():
    torch.manual_seed(2)
    logits = torch.randn(4, 1100) * 3
    logits[1, 5:], logits[3] = -torch.inf, torch.nan  # as a grammar leaves them, and as padding may be
    settings = Sampling(temperature=2, top_k=0), Sampling(temperature=5), Sampling(temperature=3, top_p=0.7)
    rows = [Row(0, 9 - index, 0, each, noise_key(index, 0)) for index, each in enumerate(settings)]
    room = DeviceRows(4, 1100, 16, DEVICE)
    room.load(rows)
    cuda.draw(logits.to(DEVICE), room.state)
    expected = [host.draw(logits[i].numpy(), None, r.sampling, r.key, r.position) for i, r in enumerate(rows)]
    assert room.state.tokens.flatten().tolist() == [*expected, 0]
    assert room.state.positions.flatten().tolist() == [10, 9, 8, -1]
    assert np.count_nonzero(drawn(room.state)) == np.count_nonzero(expected)
