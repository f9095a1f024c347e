"""Which programs an artifact holds.

Only the stock program is the whole model and owns tensors. The others take weights and cache as inputs, and
a block program is run once for each layer, so that a further shape costs one layer's compile time.
"""

from dataclasses import replace

from torchchat.exporter.views import traceable
from torchchat.models.artifact.manifest import Program, ProgramKind
from torchchat.models.batch_sizes import SCORED_AT_ONCE, step_sizes
from torchchat.quantize.plan import Plan

# A CPU program cuts its padding off, so one size serves it. CUDA pays for padding.
_PROMPT_CHUNKS = {"cpu": (256,), "cuda": (16, 64, 128, 256, 512, 1024, 2048)}
_CPU_HEAD_ROWS = (4, 8)


def list_programs(plan: Plan, dynamic_shapes: bool, max_batch_size: int | None = None) -> tuple[Program, ...]:
    """The stock program first. The others follow by the time that they take to compile."""
    steps = step_sizes(plan.device_type, max_batch_size)[::-1]
    chunks = {min(size, plan.context_length) for size in _PROMPT_CHUNKS[plan.device_type]}
    # A prompt that fits a step is read as one.
    blocks = [(1, size) for size in sorted(chunks, reverse=True) if size > steps[0]]
    # On a CPU, the stock program decodes one sequence with one call. On CUDA a graph hides the calls.
    on_cpu = plan.device_type == "cpu"
    blocks += [(size, 1) for size in steps if size > 1 or not on_cpu]
    groups = plan.layer_groups if len(plan.layer_groups) > 1 else ((),)
    scored = min(SCORED_AT_ONCE, plan.context_length)
    heads = [min(steps[0], rows) for rows in _CPU_HEAD_ROWS] if on_cpu else steps

    def shape(kind: ProgramKind, tokens: int | None, sequences: int = 1) -> Program:
        return Program(kind, tokens, (), (), sequences)

    shapes = [shape("stock", None if dynamic_shapes else 1)]
    shapes += [
        replace(shape("block", tokens, sequences), layers=group)
        for sequences, tokens in blocks
        for group in groups
    ]
    shapes += [shape("head", size) for size in sorted({scored, *heads}, reverse=True)]
    shapes += [shape("embed", None)] + [shape("sample", None)] * (not on_cpu)
    decoder = plan.decoder(tuned=False)
    views = [(each, traceable(decoder, plan, each)) for each in shapes]
    return tuple(replace(each, inputs=tuple(view.inputs), outputs=view.outputs) for each, view in views)
