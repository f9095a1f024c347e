"""How well a model predicts a text, and how far its predictions are from a reference's."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.progress import track
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.vocabulary import same_vocabulary
from torchchat.runner.api import Model
from torchchat.runner.backends.base import Backend
from torchchat.runner.evaluation.limits import check_limit, choose_window
from torchchat.runner.evaluation.scores import Scores, score_windows
from torchchat.runner.evaluation.windows import cut_windows, first_scored


def evaluate_text(
    model: Model,
    text: str,
    *,
    reference: Model | None = None,
    window: int | None = None,
    limit: int | None = None,
) -> Scores:
    """Scores the first `limit` windows, or all. It takes both models' caches, and so ends their jobs."""
    check_limit(limit)
    models = [model] if reference is None else [model, reference]
    size = choose_window(window, *(each.description for each in models))
    if reference is not None:
        _check_reference(model, reference)
    windows = cut_windows(model.engine.tokenizer, text, size, limit)
    for each in models:
        each.engine.reserve(each.engine.backend.slots)  # the engine must forget what its cache held
    logits = scored_logits(model.engine.backend, track(windows, "Scoring"))
    expected = None if reference is None else scored_logits(reference.engine.backend, windows)
    return score_windows(windows, logits, expected)


def scored_logits(backend: Backend, windows: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    """The predictions of the windows' `scored_tokens`."""
    for window in windows:
        unscored = first_scored(window)
        for logits in backend.score(window[:-1]):
            yield logits[max(unscored, 0) :]
            unscored -= len(logits)


def check_vocabulary(reference: Model, ours: TextAssets) -> None:
    theirs = reference.engine.text
    if ours.vocab_size != theirs.vocab_size or not same_vocabulary(ours, theirs):
        raise TorchchatError(
            f"The reference {reference.description.name} has another vocabulary or tokenizer "
            f"({theirs.vocab_size} tokens) than the model ({ours.vocab_size}), so their "
            "predictions cannot be compared. Name the model that this one was made from."
        )


def _check_reference(model: Model, reference: Model) -> None:
    if reference.engine is model.engine:
        raise TorchchatError("A model holds one cache, so it cannot be its own reference. Load it twice.")
    check_vocabulary(reference, model.engine.text)
    ours, theirs = model.description, reference.description
    if ours.random_weights and theirs.random_weights and ours.device_type != theirs.device_type:
        raise TorchchatError(
            "Random weights differ between a CPU and a GPU, so the reference would be another model. "
            f"Add --reference-device {ours.device_type}."
        )
