import random
from types import SimpleNamespace

import pytest

from torchchat.models.errors import TorchchatError
from torchchat.models.text.stream import TextStream


def run(tokens, stop):
    """What each token and then the flush shows, and whether the stream stopped."""
    tokenizer = SimpleNamespace(token_bytes=lambda i: tokens[i].encode(), strips_leading_space=False)
    stream = TextStream(tokenizer, [], stop)
    return [*map(stream.push, range(len(tokens))), stream.flush()], stream.stopped


def test_a_stop_string_across_tokens_is_never_shown():
    assert run(["ok E", "N", "D more", "later"], ["END"]) == (["ok ", "", "", "", ""], True)


def test_an_unfinished_stop_string_is_shown_in_the_end():
    assert run(["ok E", "N"], ["END"]) == (["ok ", "", "EN"], False)
    assert run(["ok E", "N", "T E"], ["END"]) == (["ok ", "", "ENT ", "E"], False)


def test_the_text_does_not_depend_on_how_tokens_split_it():
    generator = random.Random(0)

    def word(longest):
        return "".join(generator.choices("abé", k=generator.randint(1, longest)))

    for _ in range(500):
        tokens, stop = [word(3) for _ in range(5)], (word(5), word(5))
        text = "".join(tokens)
        ends = [end for end in range(len(text) + 1) if text[:end].endswith(stop)]
        expected = min(text[: ends[0]].removesuffix(s) for s in stop) if ends else text
        shown, stopped = run(tokens, stop)
        assert ("".join(shown), stopped) == (expected, bool(ends))


def test_an_empty_stop_string_is_refused():
    with pytest.raises(TorchchatError, match="empty"):
        run([], [""])
