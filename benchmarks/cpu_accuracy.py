"""What the CPU kernels' arithmetic adds to the error of the weights that they read.

    python -m benchmarks.cpu_accuracy TEXT ARTIFACT.so [ARTIFACT.so ...]

Prints the mean KL divergence from the unquantized model in fp32, over the second halves of 8 windows of 512
tokens. The twin holds the artifact's weights, and does all its arithmetic in fp32.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

from torchchat.models.attention.cache import Placement
from torchchat.runner.api import Model, load
from torchchat.runner.backends.eager import EagerBackend

_WINDOWS, _WINDOW = 8, 512
_SCORED = range(_WINDOW // 2, _WINDOW)
_PROMPT_PASS = 8  # the fewest tokens that go to the prompt kernels


def eager_logits(model: Model, window: list[int]) -> Tensor:
    backend = model.engine.backend
    assert isinstance(backend, EagerBackend)
    placement = Placement(torch.arange(_WINDOW, dtype=torch.int32)[None], backend.slots)
    hidden = backend.decoder(torch.tensor([window], dtype=torch.int32), placement, backend.cache)
    return backend.decoder.logits(hidden[_SCORED.start :])


def artifact_logits(model: Model, window: list[int], count: int) -> Tensor:
    """Each scored token is the last of a pass of `count`."""
    read = model.engine.backend.read
    read(window[: _SCORED.start], 0)
    return torch.cat([read(window[last + 1 - count : last + 1], last + 1 - count) for last in _SCORED])


def divergence(exact: Tensor, logits: Tensor) -> float:
    return float((exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean())


@torch.inference_mode()
def main(text: str, *artifacts: str) -> None:
    print("| Artifact | Twin | Decode | Prompts |\n|---|---|---|---|")
    for path in artifacts:
        model = load(path)
        held = model.description
        weights_only = {key: value for key, value in held.recipe.items() if key != "precision"}
        exact = load(held.name, device="cpu", dtype="fp32", max_seq_length=_WINDOW)
        twin = load(held.name, device="cpu", dtype="fp32", max_seq_length=_WINDOW, quantize=weights_only)
        assert isinstance(twin.engine.backend, EagerBackend)
        for module in twin.engine.backend.decoder.modules():
            vars(module).pop("int8_activations", None)
        tokens = model.engine.tokenizer.encode(Path(text).read_text()[: 8 * _WINDOWS * _WINDOW])
        scores = []
        for first in range(0, _WINDOWS * _WINDOW, _WINDOW):
            window = tokens[first : first + _WINDOW]
            candidates = [eager_logits(twin, window)]
            candidates += [artifact_logits(model, window, count) for count in (1, _PROMPT_PASS)]
            expected = eager_logits(exact, window)
            scores.append([divergence(expected, logits) for logits in candidates])
        cells = " | ".join(f"{score:.5f}" for score in torch.tensor(scores).mean(0))
        print(f"| {Path(path).stem} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
