"""Fixes what is measured, once the model's context length is known."""

from collections.abc import Sequence

import torch

from torchchat.models.errors import TorchchatError
from torchchat.runner.api import Model
from torchchat.runner.bench.report import Experiment

_PROMPT_TOKENS = 512
_NEW_TOKENS = 128


def plan_experiment(
    model: Model, prompt_tokens: Sequence[int], depths: Sequence[int], new_tokens: int | None
) -> Experiment:
    """A default shrinks to fit a short context. A length that was asked for fits or is refused."""
    held = model.description
    context = held.context_length
    lengths = sorted(set(prompt_tokens)) or [min(_PROMPT_TOKENS, context // 2)]
    depths = sorted({0, *depths})
    new_tokens = new_tokens or max(2, min(_NEW_TOKENS, context // 2))
    for asked, needed in (
        (f"--prompt-tokens {lengths[-1]}", lengths[-1] + 1),
        (f"--depth {depths[-1]} with --max-new-tokens {new_tokens}", depths[-1] + 1 + new_tokens),
    ):
        if needed > context:
            raise TorchchatError(
                f"{asked} needs a context of {needed} tokens, and this one holds {context}. "
                "Ask for fewer, or export or load the model with a larger --max-seq-length."
            )
    return Experiment(
        model=held.name,
        random_weights=held.random_weights,
        mode=model.mode,
        device=held.device_type,
        dtype=held.dtype,
        quantize={key: value for key, value in held.recipe.items() if key not in ("precision", "executor")},
        context_length=context,
        threads=torch.get_num_threads() if held.device_type == "cpu" else None,
        sequential_prefill=model.engine.backend.sequential_prefill,
        speculation=str(model.engine.speculator) if model.engine.speculator else None,
        prompt_tokens=lengths,
        depths=depths,
        new_tokens=new_tokens,
    )
