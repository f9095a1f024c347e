"""Who holds which slot of the cache. A slot keeps its last job's tokens, for prompts that start alike."""

from torchchat.runner.backends.base import Backend
from torchchat.runner.engine.job import Job
from torchchat.runner.prefixes import shared_length

_SHORTEST_COPY = 8  # tokens
_SMALL_LOSS = 64  # tokens, which are not worth a copy to keep


class Slots:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._last: dict[int, Job | None] = dict.fromkeys(range(backend.slots))  # the longest unused first

    def admit(self, job: Job) -> bool:
        """Give the job a slot with as much of its prompt as the cache holds, unless none is free."""
        free = [slot for slot, last in self._last.items() if last is None or last.done]
        if not free:
            return False
        slot, shared = free[0], 0
        held = {slot: last for slot, last in self._last.items() if last and job.request.reuse_prefix}
        if held:
            prompt = job.tokens[:-1]  # its last token is always read, for the logits
            lengths = {
                slot: min(last.cached, shared_length(last.tokens, prompt)) for slot, last in held.items()
            }
            source = max(lengths, key=lambda slot: (lengths[slot], slot in free))
            shared = lengths[source]
            losses = {slot: last.cached - lengths[slot] for slot, last in held.items()}
            # A slot is taken over where that loses less than it keeps, and no more than a copy writes over.
            bearable = min(shared, max(losses.get(slot, 0), _SMALL_LOSS))
            if source in free and (source == slot or losses[source] <= bearable):
                slot = source
            elif shared < _SHORTEST_COPY:
                shared = 0
        del self._last[slot]
        self._last[slot], job.slot = job, slot
        if shared and slot != source:
            self._backend.copy_prefix(source, slot, shared)
        job.cached = job.reused = shared
        return True
