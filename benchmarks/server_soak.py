"""Many mixed requests at once, a fifth of them cancelled or malformed, and what must hold after them."""

import asyncio
import json
import os
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from server_client import Client

_CLIENTS, _TOKENS = 24, 16
_KINDS = ["cancelled", "malformed", *["seeded"] * 4, "schema", "schema", "chat", "choices"]
_MALFORMED = [
    b'{"prompt": "cut',
    b"[" * 5000,
    {"prompt": "a", "temperature": -1},
    {"prompt": [10**9]},
    {"prompt": [5] * 200_000},
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
    {"prompt": "a", "unknown": 1},
]
_FLAT_BYTES = 32e6


async def soak(client: Client, prompts: Sequence[list[int]], requests: int) -> dict[str, Any]:
    """`faults` is empty if all is well. Memory is the host's, from a fifth of the way to the end."""
    alone = [await client.stream(prompt, _TOKENS, seed=1) for prompt in prompts]
    run = _Soak(client, prompts, [each.text for each in alone], max(each.last - each.sent for each in alone))
    memory = []
    for fifth in range(5):
        numbers = iter(range(requests * fifth // 5, requests * (fifth + 1) // 5))
        await asyncio.gather(*(run.work(numbers) for _ in range(_CLIENTS)))
        metrics = (await client.send("/metrics")).body
        memory.append(float(re.findall(r"^process_resident_memory_bytes (\S+)", metrics, re.MULTILINE)[0]))

    await asyncio.sleep(1)
    health = await client.get("/health")
    checks = {
        f"a stuck slot: {health}": health["running"] or health["waiting"],
        "a 5xx or an engine error in /metrics": re.search(r'status="5|reason="error"', metrics),
        "a traceback in the log": "Traceback" in "".join(client.log),
        "memory grew": memory[-1] - memory[0] > _FLAT_BYTES,
    }
    cancelled = re.findall(r'^torchchat_sequences_total{reason="cancelled"} (\S+)', metrics, re.MULTILINE)
    return {
        "requests": dict(run.counts),
        "seeded_same_as_alone": run.same,
        "sequences_cancelled": sum(map(float, cancelled)),
        "resident_mb": [round(each / 1e6, 1) for each in memory],
        "faults": run.faults + [fault for fault, found in checks.items() if found],
    }


class _Soak:
    def __init__(
        self, client: Client, prompts: Sequence[list[int]], texts: list[str], alone_s: float
    ) -> None:
        self._client, self._prompts, self._texts, self._alone_s = client, prompts, texts, alone_s
        self._exact = "float32, cpu" in "".join(client.log)  # elsewhere a batch rounds differently
        self.counts: Counter[str] = Counter()
        self.same = 0
        self.faults: list[str] = []

    async def work(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            kind = _KINDS[number % len(_KINDS)]
            self.counts[kind] += 1
            if not await self._sound(kind, number):
                self.faults.append(f"request {number} ({kind})")

    async def _sound(self, kind: str, number: int) -> bool:
        chance = random.Random(number)
        which, stream = chance.randrange(len(self._prompts)), chance.random() < 0.5
        path = "/v1/completions"
        body: dict[str, Any] = {"prompt": self._prompts[which], "max_tokens": _TOKENS, "stream": stream}
        match kind:
            case "malformed":
                return (await self._client.send(path, chance.choice(_MALFORMED))).status == 400
            case "cancelled":
                body |= {"max_tokens": 10 * _TOKENS, "ignore_eos": True}
                return (
                    await self._client.send(path, body, chance.uniform(0, 8 * self._alone_s))
                ).status < 500
            case "seeded":
                body |= {"seed": 1, "ignore_eos": True}
            case "schema":
                wanted = {"type": "json_schema", "json_schema": {"schema": {"const": [number]}}}
                body |= {"response_format": wanted}
            case "choices":
                body |= {"n": 3, "logprobs": 2, "frequency_penalty": 0.5, "stop": ["the"]}
            case "chat":
                path, body["messages"] = (
                    "/v1/chat/completions",
                    [{"role": "user", "content": f"Say {number}"}],
                )
                del body["prompt"]
        exchange = await self._client.send(path, body)
        if exchange.status != 200 or (stream and "data: [DONE]" not in exchange.body):
            return False
        if len({each["id"] for each in exchange.objects}) != 1:
            return False
        if kind == "seeded":
            return self._is_its_own(exchange.text, which)
        return kind != "schema" or exchange.text == json.dumps([number])

    def _is_its_own(self, text: str, which: int) -> bool:
        """It is the text that it had alone; or, where rounding differs, it is not far nearer another's."""
        self.same += text == self._texts[which]
        shared = [len(os.path.commonprefix([text, each])) for each in self._texts]  # noqa: RUF071
        return text == self._texts[which] or (not self._exact and max(shared) < shared[which] + 20)
