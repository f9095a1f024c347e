"""How many rows a decode step can hold. A row is a sequence's next token, or a token of its draft."""

from torchchat.models.errors import TorchchatError

DEFAULT_BATCH_SIZE = {"cpu": 8, "cuda": 32}
LARGEST_BATCH_SIZE = {"cpu": 32, "cuda": 128}
SCORED_AT_ONCE = 256  # tokens of a text, whose logits take up to 1 MB each


def step_sizes(device_type: str, max_batch_size: int | None = None) -> tuple[int, ...]:
    """The sizes that are worth compiling. A step is padded to the next one."""
    largest = DEFAULT_BATCH_SIZE[device_type] if max_batch_size is None else max_batch_size
    if not 1 <= largest <= LARGEST_BATCH_SIZE[device_type]:
        raise TorchchatError(
            f"--max-batch-size is {largest}, but on {device_type} must be from 1 to "
            f"{LARGEST_BATCH_SIZE[device_type]}."
        )
    smallest = 1 if device_type == "cpu" else 2  # on a GPU, four rows cost what two would
    powers = (1 << power for power in range(smallest, largest.bit_length()))
    return tuple(sorted({1, *powers, largest}))
