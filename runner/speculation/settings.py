"""From the speculation flags to a `Speculator`, or to a refusal."""

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.vocabulary import same_vocabulary
from torchchat.runner.backends.base import Backend
from torchchat.runner.speculation.planner import Speculator

_MODES = ("auto", "lookup", "off")
_LONGEST_LOOKUP, _LONGEST_MODEL_DRAFT = 15, 5


def check_flags(mode: str | None, longest: int | None, has_drafter: bool, has_recipe: bool) -> None:
    """What can be refused before any model loads."""
    if mode not in (None, *_MODES):
        raise TorchchatError(f"--speculate is {mode!r}, but must be one of {', '.join(_MODES)}.")
    if longest is not None and longest < 1:
        raise TorchchatError(f"--speculate-k is {longest}, but must be at least 1.")
    if has_recipe and not has_drafter:
        raise TorchchatError("--draft-quantize needs a draft model. Name one with --draft-checkpoint-path.")
    if has_drafter and mode in ("lookup", "off"):
        raise TorchchatError(f"--speculate {mode} uses no draft model. Leave out one of the two flags.")
    if longest is not None and mode == "off":
        raise TorchchatError("--speculate off makes no drafts for --speculate-k to limit. Leave one out.")


def check_vocabulary(ours: TextAssets, theirs: TextAssets, name: str) -> None:
    if not same_vocabulary(ours, theirs):
        raise TorchchatError(
            f"The draft model {name} has another vocabulary than the model. "
            "Draft with a smaller model of the same family, or leave it out."
        )


def make_speculator(
    backend: Backend, mode: str | None, longest: int | None, drafter: Backend | None, compiles: bool
) -> Speculator | None:
    """`compiles`: each further size of step would be compiled at launch, which drafts seldom repay."""
    most = backend.step_sizes[-1] - 1
    needed = mode == "lookup" or longest is not None or drafter is not None
    unasked = not needed and mode is None
    if (
        mode == "off"
        or not (needed or (most and backend.rows_are_cheap))
        or (unasked and (compiles or backend.description.random_weights))
    ):
        return None
    if not backend.rows_are_cheap:
        raise TorchchatError(
            "This file's runtime would check a draft one token at a time, which gains nothing. "
            "Leave the speculation flags out, or export a .so."
        )
    if (longest or 1) > most:
        raise TorchchatError(
            f"This model checks {most} drafted tokens in a pass, and {longest or 1} were asked for. "
            f"Export it again with a --max-batch-size above {longest or 1}"
            + (", or lower --speculate-k." if most else ", or leave the speculation flags out.")
        )
    usual = _LONGEST_MODEL_DRAFT if drafter else _LONGEST_LOOKUP
    return Speculator(backend, longest or min(usual, most), mode == "lookup", drafter)
