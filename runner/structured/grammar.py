"""From llguidance's Lark grammars to the engine's `Constraint`, for any kind of tokenizer."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from torchchat.models.errors import TorchchatError
from torchchat.models.text.tokenizer import Tokenizer
from torchchat.runner.engine import Constraint, Engine

_LIMITS = LLParserLimits(verbose_errors=False)
# Forcing would call back into Python to tokenize text that the grammar fixes. The model chooses instead.
_HEADER = '%llguidance {"no_forcing": true}\n'
_CONTROL = b"\xff"  # llguidance's mark of a token that is not text
# llguidance recurses, by about 5 KB, for each property and each `$ref` of a chain. That can overflow a
# usual stack and kill the process, so it gets a thread with room for the largest schema that we admit.
_STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()


class GrammarError(TorchchatError):
    """A schema cannot be enforced, which may show only while generating."""


def compile_grammars(
    engine: Engine, grammars: Sequence[str], shown_specials: Sequence[int] = ()
) -> Callable[[], Constraint]:
    """A factory for `Request.constraint`, which admits the texts of any of `grammars`."""
    vocabulary = load_vocabulary(engine, shown_specials)
    matchers = [_compile(vocabulary, grammar) for grammar in grammars]
    vocab_size = engine.text.vocab_size
    _Matching(matchers, vocab_size).allowed()  # raises here, and leaves the first states built for each copy
    return lambda: _Matching([matcher.deep_copy() for matcher in matchers], vocab_size)


def _compile(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(LLMatcher, vocabulary, _HEADER + grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def load_vocabulary(engine: Engine, shown_specials: Sequence[int] = ()) -> LLTokenizer:
    """Slow the first time, for a large vocabulary. Grammars see `shown_specials` as their spelling."""
    return _vocabulary(engine.tokenizer, engine.text.vocab_size, engine.text.stop_ids, tuple(shown_specials))


@dataclass
class _Tokens:
    """What `TokenizerWrapper` reads."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing tokenizes


@functools.lru_cache(maxsize=2)
def _vocabulary(
    tokenizer: Tokenizer, vocab_size: int, stop_ids: tuple[int, ...], shown: tuple[int, ...]
) -> LLTokenizer:
    tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
    for spelling, token in tokenizer.special_ids.items():
        if token in shown:
            tokens[token] = spelling.encode()
    for token in stop_ids:
        tokens[token] = b""
    if not stop_ids:  # llguidance needs an end: this one lies past the words of our masks
        tokens += [b""] * (-vocab_size % 32 + 1)
    ends = list(stop_ids) or [len(tokens) - 1]
    tokens = [data or b"%s<%d>" % (_CONTROL, token) for token, data in enumerate(tokens)]
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, ends[0])), eos_token=ends)


class _Matching:
    def __init__(self, matchers: list[LLMatcher], vocab_size: int) -> None:
        self._matchers = matchers  # those that the text so far fits
        self._words = -(-vocab_size // 32)

    @property
    def finished(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._matchers)

    def allowed(self) -> NDArray[np.int32]:
        mask = np.zeros(self._words, np.int32)
        for matcher in self._matchers:
            mask |= np.frombuffer(matcher.compute_bitmask(), np.int32, self._words)
            if matcher.is_error():
                raise _failure(matcher)
        return mask

    def accept(self, token: int) -> None:
        fitting = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        if not fitting:
            raise _failure(self._matchers[0])
        self._matchers = fitting


def _failure(matcher: LLMatcher) -> GrammarError:
    # The place in our grammar, and its lines after the cause, would mean nothing to the schema's author.
    error = re.sub(r"^at \S+ (failed to compile JSON schema: )?|\n *\d+ \|[\s\S]*", "", matcher.get_error())
    cause = " ".join(error.replace("<non-verbose/>", "").split())[:300].rstrip(".")
    return GrammarError(f"The JSON schema cannot be enforced ({cause}). Correct or simplify it.")
