"""What `bench --json` prints. A stored format: see docs/cli.md before changing it."""

from typing import Any, TypedDict

FORMAT_VERSION = 1


class Experiment(TypedDict):
    """What must be equal for two reports to be compared."""

    model: str
    random_weights: bool
    mode: str
    device: str
    dtype: str
    quantize: dict[str, Any]
    context_length: int
    threads: int | None  # None on a GPU
    sequential_prefill: bool
    speculation: str | None  # None: off
    prompt_tokens: list[int]
    depths: list[int]
    new_tokens: int


class Prefill(TypedDict):
    prompt_tokens: int
    time_to_first_token_s: float
    tokens_per_s: float


class Decode(TypedDict):
    depth: int
    tokens_per_s: float
    tokens_per_pass: float
    bandwidth_share: float


class Report(TypedDict):
    format_version: int
    experiment: Experiment
    hardware: dict[str, str | None]
    versions: dict[str, str | None]
    repeats: int
    prefill: list[Prefill]
    decode: list[Decode]
    plain_callable_tokens_per_s: float | None
    load_s: float
    warm_up_s: float
    peak_memory_bytes: int
    weight_bytes: int
    cache_bytes: int
    read_bytes_per_s: float
