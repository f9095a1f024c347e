"""Perplexity and divergence from streams of logits, keeping a few numbers for each token and no table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchchat.runner.evaluation.windows import scored_tokens

_ROWS = 32  # scored at once


@dataclass(frozen=True)
class Scores:
    """Perplexity is for each token, and KL(reference || model) in nats. The last four need a reference."""

    window: int
    windows: int
    tokens: int  # those that were scored
    perplexity: float
    reference_perplexity: float | None = None
    mean_kl: float | None = None
    p99_kl: float | None = None
    same_top_token: float | None = None  # a share


@torch.inference_mode()
def score_windows(
    windows: Sequence[Sequence[int]], logits: Iterable[Tensor], reference: Iterable[Tensor] | None = None
) -> Scores:
    """Each stream has a row for each of the windows' `scored_tokens`, in pieces of any sizes."""
    tokens = torch.tensor([token for window in windows for token in scored_tokens(window)])
    streams = [_blocks(stream) for stream in (logits, reference) if stream is not None]
    columns = torch.empty(1 if reference is None else 4, len(tokens), dtype=torch.float64)
    for targets, results, *blocks in zip(tokens.split(_ROWS), columns.split(_ROWS, 1), *streams, strict=True):
        results.copy_(_token_scores(targets, *blocks))
    counts, means = (len(windows[0]), len(windows), len(tokens)), columns.mean(1)
    perplexities = means[:2].exp().tolist()
    if reference is None:
        return Scores(*counts, *perplexities)
    tail = float(np.quantile(columns[2].numpy(), 0.99))
    return Scores(*counts, perplexities[0], perplexities[1], float(means[2]), tail, float(means[3]))


def _token_scores(targets: Tensor, logits: Tensor, reference: Tensor | None = None) -> Tensor:
    """`[figures, tokens]`: the loss; and the reference's loss, the KL, and whether the top tokens agree."""
    # float64, since a 16-bit model's KL is a small difference between large sums.
    ours, targets = logits.log_softmax(-1, dtype=torch.float64), targets.to(logits.device)[:, None]
    figures = [-ours.gather(1, targets)[:, 0]]
    if reference is not None:
        theirs = reference.to(logits.device).log_softmax(-1, dtype=torch.float64)
        divergence = (theirs.exp() * (theirs - ours)).sum(-1)
        figures += [-theirs.gather(1, targets)[:, 0], divergence, ours.argmax(-1) == theirs.argmax(-1)]
    return torch.stack(figures)


def _blocks(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same rows, `_ROWS` at a time, so that two back ends with different passes line up."""
    held: list[Tensor] = []
    for piece in pieces:
        for row in piece:
            held.append(row)
            if len(held) == _ROWS:
                yield torch.stack(held)
                held = []
    if held:
        yield torch.stack(held)
