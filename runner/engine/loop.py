"""The only generation loop. It yields events and prints nothing."""

import secrets
import threading
import time
from collections.abc import Iterator
from typing import Literal

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import NOT_FINITE, noise_key
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.stream import TextStream
from torchchat.models.text.tokenizer import load_tokenizer
from torchchat.runner.backends.base import Backend
from torchchat.runner.engine.events import Completion, Piece, Request


class Engine:
    """Holds one sequence: starting a generation ends the one before it."""

    def __init__(self, backend: Backend, text: TextAssets) -> None:
        self.backend = backend
        self.text = text
        self.tokenizer = load_tokenizer(text)
        self._lock = threading.Lock()
        self._owner: object = None

    def check(self, request: Request) -> None:
        context_length = self.backend.description.context_length
        if not request.prompt:
            raise TorchchatError(
                "The prompt is empty, and this model has no token to begin with. Give some text."
            )
        if len(request.prompt) >= context_length:
            longest = self.backend.description.config.context_length
            longer = f", or export or load the model with --max-seq-length up to {longest}" * (
                longest > context_length
            )
            raise TorchchatError(
                f"The prompt has {len(request.prompt)} tokens, and the context holds {context_length}, "
                f"answer included. Shorten the prompt{longer}."
            )
        if request.max_new_tokens < 1:
            raise TorchchatError(f"--max-new-tokens is {request.max_new_tokens}, but must be at least 1.")

    def warm_up(self, request: Request) -> None:
        """Pay the one-time costs that would otherwise count in this request's times."""
        self.check(request)
        with self._lock:
            self._owner = None
            self.backend.warm_up(len(request.prompt))
            self.backend.synchronize()

    def generate(self, request: Request) -> Iterator[Piece | Completion]:
        self.check(request)
        description = self.backend.description
        seed = secrets.randbits(53) if request.seed is None else request.seed
        limit = min(request.max_new_tokens, description.context_length - len(request.prompt))
        stop_ids = () if request.ignore_eos or description.random_weights else self.text.stop_ids
        stream = TextStream(self.tokenizer, request.prompt, request.stop)
        token_ids: list[int] = []
        pieces: list[str] = []
        draws, ended = 0, False

        self.backend.synchronize()
        started = first = last = time.perf_counter()
        for token in self._tokens(request, noise_key(seed, request.sample), limit):
            last = time.perf_counter()
            first = first if draws else last
            draws += 1
            if ended := token in stop_ids:
                break
            token_ids.append(token)
            if piece := stream.push(token):
                pieces.append(piece)
                yield Piece(piece)
            if stream.stopped:
                break
        if piece := stream.flush():
            pieces.append(piece)
            yield Piece(piece)
        reason: Literal["stop", "length"] = "stop" if ended or stream.stopped else "length"
        yield Completion(
            "".join(pieces),
            token_ids,
            len(request.prompt),
            reason,
            seed,
            draws,
            first - started,
            last - first,
        )

    def _tokens(self, request: Request, key: tuple[int, int], limit: int) -> Iterator[int]:
        backend, drawer = self.backend, self.backend.drawer
        with self._lock:
            self._owner = ticket = object()
            backend.begin(request.prompt, request.sampling, key)
        started = 1
        for taken in range(limit):
            with self._lock:
                if self._owner is not ticket:
                    raise TorchchatError(
                        "A newer generation has taken this model's cache. Finish one before the next."
                    )
                while started < min(limit, taken + 1 + drawer.lookahead):
                    drawer.advance(backend.read)
                    started += 1
                token = drawer.take()
            if token == NOT_FINITE:
                raise self._overflow()
            yield token

    def _overflow(self) -> TorchchatError:
        remedy = (
            "This model overflows float16: export or load the model with --dtype bf16."
            if self.backend.description.dtype == "float16"
            else "The weights are probably damaged: download or export the model again."
        )
        return TorchchatError(f"The model's output is NaN or infinite. {remedy}")
