"""From a task's `generation_kwargs` to a request."""

from collections.abc import Mapping
from typing import Any

from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.models.utils import normalize_gen_kwargs

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.runner.engine import Request

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def generation_request(generation_kwargs: Mapping[str, Any]) -> Request:
    """With no prompt yet. It is greedy unless the task samples."""
    settings = dict(normalize_gen_kwargs(dict(generation_kwargs)))
    stop, length = [text for text in settings.pop("until") if text], settings.pop("max_gen_toks")
    defaults: dict[str, Any] = {"temperature": float(settings.pop("do_sample")), "top_k": 0}
    if unknown := settings.keys() - _SAMPLING:
        raise TorchchatError(
            f"A task's generation_kwargs hold {', '.join(sorted(unknown))}, which torchchat lacks. "
            f"Use only until, max_gen_toks, do_sample, {', '.join(_SAMPLING)}."
        )
    sampling = Sampling(**defaults | settings)
    return Request((), length, sampling, DEFAULT_OTHER_SEED, stop=stop, reuse_prefix=True)
