"""Servers on loopback, each over an engine of its own, and the official client."""

import threading
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from torchchat.runner.api import load
from torchchat.runner.server.guard import Access
from torchchat.runner.server.serving import Server, listen


class Served:
    """A running server, whose engine a test can hold still or dictate to."""

    def __init__(self, engine, server, port, key):
        self.engine, self.server, self.port = engine, server, port
        url = f"http://127.0.0.1:{port}"
        self.http = openai.DefaultHttpxClient(base_url=url, trust_env=False, timeout=60)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def chat(self, content="Hello", **options):
        defaults = {"model": "any", "messages": [{"role": "user", "content": content}], "seed": 1}
        return self.client.chat.completions.create(**defaults | options)

    def complete(self, prompt="Once upon", **options):
        return self.client.completions.create(**{"model": "any", "prompt": prompt, "seed": 1} | options)

    def text(self, prompt="Once upon", **options):
        return self.complete(prompt, **{"max_tokens": 16} | options).choices[0].text

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return Counter({" ".join([each.name, *each.labels.values()]): each.value for each in samples})

    def wait_for(self, **status):
        for _ in range(6000):
            if status.items() <= self.http.get("/health").json().items():
                return
            time.sleep(0.01)
        pytest.fail(f"/health never said {status}")

    @contextmanager
    def held(self, after=0):
        """The engine takes that many more steps, and then none. It still takes and cancels jobs."""
        step, left = self.engine.step, iter(range(after))

        def limited():
            if next(left, None) is not None:
                return step()
            time.sleep(0.002)
            return []

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.engine, "step", limited)
            yield

    @contextmanager
    def saying(self, text):
        """The model says that and stops, as far as the request's own constraint lets it."""
        submit, tokenizer = self.engine.submit, self.engine.tokenizer
        tokens = [*tokenizer.encode_pieces(tokenizer.split_specials(text)), self.engine.text.stop_ids[0]]

        def dictate(request):
            inner = request.constraint and request.constraint()
            return submit(
                replace(request, constraint=lambda: Script(tokens, inner, self.engine.text.vocab_size))
            )

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.engine, "submit", dictate)
            yield


class Script:
    def __init__(self, tokens, inner, vocab_size):
        self.tokens, self.inner, self.words = list(tokens), inner, -(-vocab_size // 32)

    @property
    def finished(self):
        return bool(self.inner and self.inner.finished)

    def allowed(self):
        mask = np.zeros(self.words, np.uint32)
        mask[self.tokens[0] // 32] = 1 << self.tokens[0] % 32
        return mask.view(np.int32)

    def accept(self, token):
        self.tokens.pop(0)
        if self.inner:
            self.inner.accept(token)


@contextmanager
def serving(engine, slots=4, max_queue=32, with_page=False, **access):
    server = Server(engine, engine.reserve(slots), max_queue, Access(**access), with_page)
    with listen("127.0.0.1", 0) as listener:
        served = Served(engine, server, listener.getsockname()[1], access.get("api_key", "unused"))
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        thread.start()
        yield served
        served.http.close()
        server.drain()
        thread.join(60)
    assert not thread.is_alive() and engine.idle


@pytest.fixture(autouse=True)
def plain_completions_are_wanted():
    warnings.filterwarnings("ignore", "deprecated$")  # the client's whole message for /v1/completions


@pytest.fixture(scope="module")
def serve():
    """`serving`, until the module's end."""
    with ExitStack() as stack:
        yield lambda engine, **options: stack.enter_context(serving(engine, **options))


@pytest.fixture(scope="module")
def served(serve, tiny_artifact):
    return serve(load(tiny_artifact).engine)
