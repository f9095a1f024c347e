"""What choosing the weights costs, measured on a few layers and projected to the whole model.

    python -m benchmarks.calibration llama3 --device cuda --quantize int4-best

Weights are random, so nothing is downloaded. Each step is timed at two depths, and extended along that line.
Noise sways the line, so the last column takes all of the deeper time to grow with the layers.
"""

import argparse
import time
from dataclasses import replace

import torch

from torchchat.models.machine.devices import find_device
from torchchat.models.sources.source import ModelSource, open_model
from torchchat.models.sources.weights import RandomWeights
from torchchat.quantize.methods.calibrated import CalibratedSource
from torchchat.quantize.plan import plan_source
from torchchat.quantize.recipe import Recipe, parse_recipe, resolve_settings
from torchchat.quantize.weights import stored_tensors
from torchchat.runner.calibration import with_calibration

_STEPS = ("Writing text", "Spending the budget", "Choosing the weights")


def seconds(whole: ModelSource, layers: int, recipe: Recipe, device: torch.device) -> list[float]:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    config = replace(whole.config, layers=layers)
    source = with_calibration(replace(whole, config=config, weights=RandomWeights(config)), recipe)
    started = now()
    if isinstance(source, CalibratedSource):
        source.samples()
    written = now()
    decoder = plan_source(source, recipe, device, None).decoder(tuned=False)
    planned = now()
    for _, tensor in stored_tensors(decoder, source, device):
        tensor.cpu()
    return [written - started, planned - written, now() - planned]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("--quantize", default="int4-best")
    parser.add_argument("--layers", type=int, nargs=2, default=(4, 8))
    args = parser.parse_args()
    recipe, _ = resolve_settings(parse_recipe(args.quantize), None, args.device)
    device, whole = find_device(recipe.device or "fast"), open_model(args.model, random_weights=True)
    (few, more), depth = args.layers, whole.config.layers

    brief = recipe.calibration and replace(recipe.calibration, samples=2, length=16)
    seconds(whole, 1, replace(recipe, calibration=brief), device)  # Libraries start up outside the times.
    first, second = (seconds(whole, layers, recipe, device) for layers in (few, more))
    print(f"| Seconds | {few} layers | {more} layers | {depth} layers, projected | At most |\n{'|---' * 5}|")
    for step, a, b in zip((*_STEPS, "All"), (*first, sum(first)), (*second, sum(second)), strict=True):
        projected = b + max(0, b - a) * (depth - more) / (more - few)
        print(f"| {step} | {a:.1f} | {b:.1f} | {projected:.1f} | {b * depth / more:.1f} |")
    if device.type == "cuda":
        print(f"\nPeak GPU memory: {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
