"""Chooses each step's drafts: those that promise the most tokens for the step's cost."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from torchchat.runner.backends.base import Backend
from torchchat.runner.speculation.costs import Costs
from torchchat.runner.speculation.draft_model import Agreement, DraftModel
from torchchat.runner.speculation.lookup import Lookup

if TYPE_CHECKING:
    from torchchat.runner.engine.job import Job

_MOST_JOBS = 8  # a larger batch has paid for its pass already
_MARGIN = 1.1  # for the errors of these estimates, and for a GPU's wait while the host checks a draft
_DRAFT_STEP_OVERHEAD = 0.04  # in steps of the large model


class _Offer(NamedTuple):
    """One more token of a job's draft."""

    chance: float
    cost: float  # of making it, in steps
    job: "Job"


class Speculator:
    def __init__(self, backend: Backend, longest: int, forced: bool, drafter: Backend | None = None) -> None:
        """A draft has at most `longest` tokens. If `forced`, one is checked even where it will not pay."""
        self.longest = longest
        self.backends = () if drafter is None else (drafter,)
        self._backend, self._forced = backend, forced
        self._costs = Costs(backend.description)
        self._model = drafter and DraftModel(drafter)
        drafter_bytes = drafter.description.bytes_read_per_token(0) if drafter else 0
        self._model_cost = drafter_bytes / self._costs.weight_bytes + _DRAFT_STEP_OVERHEAD
        # What a job learns is its own, so that a seeded request does not depend on those before it.
        self._states: WeakKeyDictionary[Job, tuple[Lookup, Agreement]] = WeakKeyDictionary()

    def __str__(self) -> str:
        drafters = "".join(f", from {each.description.name}" for each in self.backends)
        return f"{'lookup' if self._forced else 'auto'}, up to {self.longest} tokens{drafters}"

    def forget(self) -> None:
        """The caches have been written over."""
        if self._model:
            self._model.held.clear()

    def wants_drafts(self, jobs: Sequence["Job"]) -> bool:
        return bool(self._choose(jobs))

    def drafts(self, jobs: Sequence["Job"]) -> dict["Job", Sequence[int]]:
        chosen = self._choose(jobs)
        drafts: dict[Job, Sequence[int]] = {}
        for job in jobs:
            own = [offer for offer in chosen if offer.job is job]
            if own and own[0].cost and self._model:
                drafts[job] = draft = self._model.draft(job, len(own))
                self._states[job][1].expect(draft)
            else:
                drafts[job] = self._states[job][0].draft(len(own)) if own else ()
        return drafts

    def _choose(self, jobs: Sequence["Job"]) -> list[_Offer]:
        if len(jobs) > _MOST_JOBS:
            return []
        offers = [offer for job in jobs for offer in self._offers(job)]
        offers.sort(key=lambda offer: -offer.chance)
        offers = offers[: self._backend.step_sizes[-1] - len(jobs)]
        if not offers:
            return []
        position = sum(job.cached for job in jobs)
        sizes = [self._backend.step_size(len(jobs) + count) for count in range(len(offers) + 1)]
        costs = {size: self._costs.step(size, position // len(jobs)) for size in set(sizes)}
        tokens = accumulate((offer.chance for offer in offers), initial=len(jobs))
        making = accumulate((offer.cost for offer in offers), initial=0)
        rates = [gain / (costs[size] + cost) for gain, size, cost in zip(tokens, sizes, making, strict=True)]
        rates[0] *= 0 if self._forced else _MARGIN
        return offers[: rates.index(max(rates))]

    def _offers(self, job: "Job") -> list[_Offer]:
        if job.request.constraint:  # its mask is known for one token at a time
            return []
        if job not in self._states:
            self._states[job] = Lookup(job.feed_limit + 1), Agreement()
        lookup, agreement = self._states[job]
        lookup.follow(job.tokens, len(job.request.prompt))
        count = min(self.longest, job.feed_limit - len(job.tokens))
        chances, cost = lookup.chances(count), 0.0
        if self._model:
            agreement.follow(job.tokens)
            room = self._model.backend.description.context_length - len(job.tokens)
            modelled = agreement.chances(min(count, room))
            if sum(max(0, chance - self._model_cost) for chance in modelled) > sum(chances):
                chances, cost = modelled, self._model_cost
        return [_Offer(chance, cost, job) for chance in chances]
