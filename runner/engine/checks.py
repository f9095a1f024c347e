"""What the engine refuses, and in which words."""

from collections.abc import Sequence

from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import free_memory
from torchchat.models.machine.resources import require_room
from torchchat.runner.backends.base import Backend
from torchchat.runner.engine.events import Request

# The share of free memory that a pool takes unasked. A GPU's rest is for activations, a host's for others.
_POOL_SHARE = {"cpu": 0.25, "cuda": 0.85}


def check_request(request: Request, backend: Backend) -> None:
    context_length = backend.description.context_length
    if not request.prompt:
        raise TorchchatError(
            "The prompt is empty, and this model has no token to begin with. Give some text."
        )
    if len(request.prompt) >= context_length:
        longest = backend.description.config.context_length
        longer = f", or export or load the model with --max-seq-length up to {longest}" * (
            longest > context_length
        )
        raise TorchchatError(
            f"The prompt has {len(request.prompt)} tokens, and the context holds {context_length}, "
            f"answer included. Shorten the prompt{longer}."
        )
    if request.max_new_tokens < 1:
        raise TorchchatError(f"--max-new-tokens is {request.max_new_tokens}, but must be at least 1.")
    if request.logprobs is not None and request.logprobs < 0:
        raise TorchchatError(f"logprobs is {request.logprobs}, but must be a count of tokens, or 0.")
    backend.check_tokens([*request.prompt, *request.sampling.logit_bias])


def pool_size(backends: Sequence[Backend], asked: int | None) -> int:
    """The slots of the first back end. The others draft for it, and need as many."""
    device, most = backends[0].device, backends[0].step_sizes[-1]
    slot_bytes, free = sum(backend.description.cache_bytes for backend in backends), free_memory(device)
    if asked is None:
        fitting = int(free * _POOL_SHARE[device.type]) // slot_bytes
        return max(1, min(backends[0].usual_batch_size, fitting))
    if not 1 <= asked <= most:
        raise TorchchatError(
            f"--max-batch-size is {asked}, but for this model must be from 1 to {most}. "
            "Ask for fewer, or export it with a larger --max-batch-size."
        )
    if asked != backends[0].slots:
        require_room(
            asked * slot_bytes,
            free,
            f"memory on {device} for the caches of {asked} sequences",
            "Lower --max-batch-size, or export the model with a smaller --max-seq-length.",
        )
    return asked


def overflow(description: Description) -> TorchchatError:
    remedy = (
        "This model overflows float16: export or load the model with --dtype bf16."
        if description.dtype == "float16"
        else "The weights are probably damaged: download or export the model again."
    )
    return TorchchatError(f"The model's output is NaN or infinite. {remedy}")
