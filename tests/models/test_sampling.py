import numpy as np
import pytest
import torch
import transformers

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.host import draw, kept_tokens
from torchchat.models.sampling.settings import Sampling, noise_key

LOGITS = torch.randn(1, 400, generator=torch.Generator().manual_seed(0)) * 2


def transformers_scores(sampling, history):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or 400),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    return transformers.LogitsProcessorList(processors)(torch.tensor([history]), LOGITS.clone())[0]


@pytest.mark.parametrize("top_k", [0, 1, 30, 400, 1000])
@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.7, 0), (1, 0.1), (0.95, 0.02), (1e-6, 1)])
def test_the_filters_keep_what_transformers_keeps(top_k, top_p, min_p):
    sampling = Sampling(1.3, top_k, top_p, min_p)
    ids, _ = kept_tokens(LOGITS[0].numpy(), sampling)
    assert ids.tolist() == transformers_scores(sampling, [0]).isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize("vary", ["seed", "sample", "position"])
def test_draws_follow_transformers_distribution(vary):
    sampling, draws = Sampling(1.5, 12, 0.95, repetition_penalty=1.2), 6000
    history = LOGITS[0].topk(6).indices[::2].tolist()
    seen = np.isin(np.arange(400), history)
    counts = np.zeros(400)
    for index in range(draws):
        seed, sample, position = (index * (vary == name) for name in ("seed", "sample", "position"))
        counts[draw(LOGITS[0].numpy(), seen, sampling, noise_key(seed, sample), position)] += 1
    expected = transformers_scores(sampling, history).softmax(-1).numpy() * draws
    possible = expected > 0
    assert not counts[~possible].any()
    chi_squared = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_squared < 31.3  # the 99.9th percentile for 11 degrees of freedom


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_p": 0},
        {"min_p": 2},
        {"repetition_penalty": 0},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_refused_by_name(options):
    with pytest.raises(TorchchatError, match=next(iter(options)).replace("_", "-")):
        Sampling(**options)
