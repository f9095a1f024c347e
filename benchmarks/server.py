"""Measures `torchchat server` over HTTP, streaming and without speculation. Prints a JSON line for each part.

    python benchmarks/server.py model.so [--parts single load prefix schema soak] [--clients 1 8 32]

Each figure is the median of --repeats runs, after one that is left out. What is compared takes turns, since
a shared host drifts, and a ratio is the median of the turns' ratios. It exits 1 if the soak finds a fault.
"""

import argparse
import asyncio
import json
import random
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any

from server_client import TORCHCHAT, Client, Exchange, running_server
from server_soak import soak

_PROMPT = "Once upon a time, there was a little girl who lived beside a quiet river."
_CLI_SAMPLING = {"temperature": 0.8, "top_k": 200}
_PERSON = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
}
_PEOPLE = {  # so many that the answer never ends early
    "type": "array",
    "minItems": 1000,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}

Figures = dict[str, Any]


class Parts:
    def __init__(self, client: Client, args: argparse.Namespace, cli_speed: Any) -> None:
        self._client, self._args, self._cli_speed, self._chance = client, args, cli_speed, random.Random(0)
        self._ids = asyncio.run(client.get("/tokenize", {"prompt": _PROMPT}))["tokens"][1:]

    async def single(self) -> Figures:
        """With `generate`'s sampling, and with the API's defaults, which have no top-k."""

        async def turn() -> Figures:
            cli, served = self._cli_speed(), await self._speed(_CLI_SAMPLING)
            figures = {"cli_tokens_per_s": cli, "tokens_per_s": served, "share": served / cli}
            return figures | {"api_defaults_tokens_per_s": await self._speed({})}

        return _medians(await self._repeat(turn))

    async def load(self) -> Figures:
        """All clients start at once. Throughput is new tokens over the whole time, prompts included."""

        async def turn() -> list[Figures]:
            bursts = [await self._burst(clients) for clients in self._args.clients]
            return [each | {"gain": each["tokens_per_s"] / bursts[0]["tokens_per_s"]} for each in bursts]

        by_count = zip(self._args.clients, *await self._repeat(turn), strict=True)
        return {f"{clients}_clients": _medians(runs) for clients, *runs in by_count}

    async def prefix(self) -> Figures:
        async def twice() -> list[Exchange]:
            prefix = self._prompt(self._args.prefix_tokens)
            return [await self._client.stream(prefix + self._prompt(16), 1) for _ in range(2)]

        runs = await self._repeat(twice)
        cold, warm = (median(run[turn].first_token_s for run in runs) for turn in (0, 1))
        cached = runs[-1][1].usage["prompt_tokens_details"]["cached_tokens"]
        return {"first_s": cold, "repeated_s": warm, "times_faster": cold / warm, "cached_tokens": cached}

    async def schema(self) -> Figures:
        wanted = {"type": "json_schema", "json_schema": {"name": "people", "schema": _PEOPLE}}

        async def turn() -> Figures:
            free = await self._speed({})
            held = await self._speed({"response_format": wanted, "ignore_eos": False})
            return {"free_tokens_per_s": free, "schema_tokens_per_s": held, "cost": 1 - held / free}

        return _medians(await self._repeat(turn))

    async def soak(self) -> Figures:
        shared = self._prompt(20)  # so that slots are taken over with a part of their text
        prompts = [shared * (index % 2) + self._prompt(4 + index) for index in range(16)]
        return await soak(self._client, prompts, self._args.soak_requests)

    async def _speed(self, fields: Mapping[str, object]) -> float:
        return (await self._client.stream(_PROMPT, self._args.new_tokens, **fields)).decode_tokens_per_s

    async def _burst(self, clients: int) -> Figures:
        prompts = [self._prompt(self._args.prompt_tokens) for _ in range(clients)]
        started = time.perf_counter()
        done = await asyncio.gather(*(self._client.stream(each, self._args.new_tokens) for each in prompts))
        seconds = max(each.last for each in done) - started
        return {
            "tokens_per_s": sum(each.usage["completion_tokens"] for each in done) / seconds,
            "each_decode_tokens_per_s": median(each.decode_tokens_per_s for each in done),
            "first_token_s": median(each.first_token_s for each in done),
        }

    async def _repeat(self, run: Callable[[], Awaitable[Any]]) -> list[Any]:
        return [await run() for _ in range(1 + self._args.repeats)][1:]

    def _prompt(self, tokens: int) -> list[int]:
        """Random, so no two share more than a token or two at their start."""
        return self._chance.choices(self._ids, k=tokens)


def _medians(runs: list[Figures]) -> Figures:
    return {name: median(run[name] for run in runs) for name in runs[0]}


@contextmanager
def paused_generate(flags: list[str], args: argparse.Namespace) -> Iterator[Callable[[], float]]:
    """A call lets `generate` write one sample, and gives its decode speed. It is stopped in between."""
    counts = ["--max-new-tokens", str(args.new_tokens), "--num-samples", str(2 + args.repeats)]
    command = [*TORCHCHAT, "generate", *flags, *counts, "--prompt", _PROMPT, "--ignore-eos", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def speed() -> float:
            assert process.stdout is not None
            process.send_signal(signal.SIGCONT)
            line = process.stdout.readline() or sys.exit("generate failed.")
            process.send_signal(signal.SIGSTOP)  # during the next sample's prompt, which is not counted
            return float(json.loads(line)["decode_tokens_per_s"])

        try:
            speed()  # it has its memory before the server sizes its pool
            yield speed
        finally:
            process.kill()


def main() -> int:
    parts = ["single", "load", "prefix", "schema", "soak"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("artifact")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--max-batch-size", help="the server's")
    sizes = {
        "prompt-tokens": 128,
        "new-tokens": 256,
        "prefix-tokens": 2000,
        "soak-requests": 1000,
        "repeats": 3,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    args = parser.parse_args()

    flags = ["--dso-path", args.artifact, "--speculate", "off"]
    pool = ["--max-batch-size", args.max_batch_size] * bool(args.max_batch_size)
    faulty = False
    peer = paused_generate(flags, args) if "single" in args.parts else nullcontext()
    with peer as cli_speed, running_server(flags + pool) as client:
        print("".join(client.log), end="", file=sys.stderr)
        measures = Parts(client, args, cli_speed)
        for part in args.parts:
            figures = asyncio.run(getattr(measures, part)())
            print(json.dumps({"part": part} | figures), flush=True)
            faulty |= bool(figures.get("faults"))
    return faulty


if __name__ == "__main__":
    sys.exit(main())
