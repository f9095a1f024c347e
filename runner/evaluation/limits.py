"""The two limits that both kinds of evaluation take."""

from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError


def choose_window(asked: int | None, *models: Description) -> int:
    """By default, the longest that every model holds."""
    shortest = min(models, key=lambda model: model.context_length)
    if asked is not None and not 1 <= asked <= shortest.context_length:
        raise TorchchatError(
            f"--max-seq-length is {asked}, and {shortest.name} has a context of {shortest.context_length} "
            "tokens. Choose a window that fits, or export or load the model with a longer context."
        )
    return asked or shortest.context_length


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise TorchchatError(f"--limit is {limit}, but must be at least 1.")
