"""Exports a model as an ExecuTorch program whose products run in XNNPACK. See docs/executorch.md."""

from dataclasses import replace

import torch

from torchchat.exporter.order import Order
from torchchat.exporter.pte.formats import require_product, xnnpack_plan
from torchchat.models.artifact.manifest import Manifest, Program, Target
from torchchat.models.artifact.payload import pack_payload
from torchchat.models.artifact.pte_runtime import require_executorch, silenced
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import available_memory, require_room
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import describe
from torchchat.quantize.weights import stored_tensors

_CPU = torch.device("cpu")
_PREFILL_TOKENS = 16  # What is left of a prompt goes a token at a time, so more would slow short ones.


def settle(order: Order) -> Order:
    require_executorch()
    recipe = order.recipe
    if recipe.device not in (None, "fast", "cpu"):
        raise TorchchatError(
            f"A .pte runs on a CPU, not on {recipe.device}. Use --device cpu, or --output-dso-path."
        )
    if recipe.dtype not in (None, "fast", "float32"):
        raise TorchchatError(
            f"A .pte computes in float32, not {recipe.dtype}. Use --dtype fp32, which also overrules a "
            "recipe's precision, and --quantize mobile for a small file."
        )
    order.require_one_sequence("A .pte")
    if recipe.budget:
        raise TorchchatError(
            'A .pte cannot spend a "budget", as XNNPACK has no 8-bit groups. Widen layers with "rules".'
        )
    for scheme in recipe.layer, recipe.head, *(rule.scheme for rule in recipe.rules):
        require_product(scheme)
    return replace(order, recipe=replace(recipe, dtype="float32", device="cpu"))


def export(source: ModelSource, order: Order) -> Manifest:
    plan = xnnpack_plan(order.final_plan(source, _CPU))
    description, decoder = describe(plan, source, order.recipe), plan.decoder(tuned=False)
    # The compiler copies the embedding twice.
    needed = description.weight_bytes + 2 * sum(each.nbytes for each in decoder.embedding.parameters())
    require_room(needed, available_memory(), "memory to hold the weights", "Use --quantize mobile.")
    sizes = {
        "forward": None if order.dynamic_shapes else 1,
        "prefill": min(_PREFILL_TOKENS, plan.context_length),
    }
    programs = tuple(Program("stock", size, ("tokens", "input_pos"), ("logits",)) for size in sizes.values())
    target = Target(str(torch.__version__), "cpu", "any", "xnnpack")
    manifest = Manifest(description, source.text.describe(), target, programs, None)
    with order.output(source, plan) as file:
        with silenced():
            from torchchat.exporter.pte.lowering import lower
            from torchchat.exporter.pte.writing import write_program
        decoder.load_state_dict(dict(stored_tensors(decoder, source, _CPU)), assign=True)
        program, named_data = lower(decoder, sizes, source.text)
        write_program(file, program, named_data, pack_payload(manifest, source.text))
    return manifest
