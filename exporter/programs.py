"""The programs of an artifact, each a view of the one decoder at one shape.

Only the stock program is the whole model and owns tensors. The others take weights and cache as inputs, and
a block program is run once for each layer, so that a further shape costs one layer's compile time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchchat.models.artifact.manifest import Program, ProgramKind
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.cpu import FEW_TOKENS
from torchchat.models.decoder import Decoder
from torchchat.quantize.plan import Plan

# A CPU program cuts its padding off, so it needs a size for each kind of kernel. CUDA pays for padding.
_PROMPT_CHUNKS = {"cpu": (FEW_TOKENS, 256), "cuda": (16, 64, 128, 256, 512, 1024, 2048)}

Shape = tuple[ProgramKind, int | None]


@dataclass(frozen=True)
class Traceable:
    """A program as torch.export takes it, on the meta device."""

    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...]
    dynamic_shapes: Any = None
    subroutines: dict[str, nn.Module] = field(default_factory=dict)


@torch.library.custom_op("torchchat::call_subroutine", mutates_args=())
def call_subroutine(name: str, inputs: list[Tensor], width: int) -> Tensor:
    """Stands for code that is compiled once, however often it is called. It may write to the cache unseen."""
    raise NotImplementedError("only a compiled program can call a subroutine")


@call_subroutine.register_fake
def _(name: str, inputs: list[Tensor], width: int) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape[0], width)


def list_programs(plan: Plan, dynamic_shapes: bool) -> tuple[Program, ...]:
    """The stock program first, since it takes the longest to compile."""
    chunks = sorted(
        {min(size, plan.context_length) for size in _PROMPT_CHUNKS[plan.device_type]}, reverse=True
    )
    shapes: list[Shape] = [("stock", None if dynamic_shapes else 1)]
    shapes += [("block", size) for size in chunks]
    shapes += [("embed", chunks[0]), ("head", 1)]
    # On a CPU, the stock program decodes with one call. On CUDA a graph hides the calls.
    if plan.device_type == "cuda":
        shapes += [("block", 1), ("embed", 1), ("sample", 1)]
    decoder = plan.decoder(tuned=False)
    views = [(shape, traceable(decoder, plan.device_type, *shape)) for shape in shapes]
    return tuple(Program(*shape, tuple(view.inputs), view.outputs) for shape, view in views)


def traceable(decoder: Decoder, device_type: str, kind: ProgramKind, tokens: int | None) -> Traceable:
    with torch.device("meta"):
        if kind == "stock":
            return _stock(decoder, tokens, use_subroutines=device_type == "cpu")
        assert tokens is not None
        if kind == "block":
            return _block(decoder, tokens, cut_padding=device_type == "cpu" and tokens > 1)
        return {"embed": _embed, "head": _head, "sample": _sample}[kind](decoder, tokens)


class _OwnedCache(nn.Module):
    def __init__(self, cache: LayerCache) -> None:
        super().__init__()
        self.keys, self.values = nn.Buffer(cache.keys), nn.Buffer(cache.values)


class _Stock(nn.Module):
    """Its buffers start as zeros, so they are holes in the file."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder
        self.cache = nn.ModuleList(_OwnedCache(layer) for layer in decoder.empty_cache())
        self.slots = nn.Buffer(torch.zeros(1, dtype=torch.int32))

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        layers: list[Any] = list(self.cache)
        cache = [LayerCache(layer.keys, layer.values) for layer in layers]
        return self.decoder.logits(self.decoder(tokens, Placement(input_pos[None], self.slots), cache))[None]


class _StockOfSubroutines(_Stock):
    """Calls the block and head programs, so that compile time does not grow with the number of layers."""

    def __init__(self, decoder: Decoder, block: Traceable, head: Traceable) -> None:
        super().__init__(decoder)
        self._block_inputs, self._head_inputs = tuple(block.inputs), tuple(head.inputs)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        config = self.decoder.config
        known = dict(self.named_parameters()) | dict(self.named_buffers())
        known |= {"hidden": self.decoder.embed(tokens), "positions": input_pos[None]}
        for layer in range(config.layers):
            inputs = [known[name.format(layer=layer)] for name in self._block_inputs]
            known["hidden"] = call_subroutine("block", inputs, config.width)
        logits: Tensor = call_subroutine(
            "head", [known[name] for name in self._head_inputs], config.vocab_size
        )
        return logits[None]


def _integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)


def _hidden(decoder: Decoder, tokens: int) -> Tensor:
    return torch.zeros(tokens, decoder.config.width, dtype=decoder.activation_dtype)


def _stock(decoder: Decoder, tokens: int | None, use_subroutines: bool) -> Traceable:
    context_length = decoder.context_length
    example = tokens or min(context_length, _PROMPT_CHUNKS["cpu"][-1])
    inputs = {"tokens": _integers(1, example), "input_pos": _integers(example)}
    length = torch.export.Dim("length", min=1, max=context_length)
    dynamic_shapes = None if tokens else ({1: length}, {0: length})
    if not use_subroutines:
        return Traceable(_Stock(decoder), inputs, ("logits",), dynamic_shapes)
    block, head = _block(decoder, 1, cut_padding=False), _head(decoder, 1)
    subroutines = {"block": block.module, "head": head.module}
    return Traceable(
        _StockOfSubroutines(decoder, block, head), inputs, ("logits",), dynamic_shapes, subroutines
    )


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor], decoder: Decoder | None = None) -> None:
        super().__init__()
        self.function = function
        self.decoder = decoder

    def forward(self, *inputs: Tensor) -> Tensor:
        # The next program takes this as an input, and assumes that it is dense.
        return self.function(*inputs).contiguous()


def _borrowing(
    decoder: Decoder,
    prefixes: tuple[str, ...],
    function: Callable[..., Tensor],
    inputs: dict[str, Tensor],
    output: str,
) -> Traceable:
    """A program whose last inputs are those weights, under the names that the stock program gives them."""
    owner = _Function(function, decoder)
    weights = {
        name: tensor.detach()
        for name, tensor in owner.named_parameters()
        if name.removeprefix("decoder.").startswith(prefixes)
    }

    def run(*tensors: Tensor) -> Any:
        borrowed = dict(zip(weights, tensors[len(inputs) :], strict=True))
        return torch.func.functional_call(owner, borrowed, tensors[: len(inputs)])

    named = {name.replace("blocks.0.", "blocks.{layer}."): tensor for name, tensor in weights.items()}
    return Traceable(_Function(run), inputs | named, (output,))


def _embed(decoder: Decoder, tokens: int) -> Traceable:
    return _borrowing(decoder, ("embedding.",), decoder.embed, {"tokens": _integers(1, tokens)}, "hidden")


def _head(decoder: Decoder, tokens: int) -> Traceable:
    prefixes = ("norm", "embedding." if decoder.head is None else "head.")
    return _borrowing(decoder, prefixes, decoder.logits, {"hidden": _hidden(decoder, tokens)}, "logits")


def _block(decoder: Decoder, tokens: int, cut_padding: bool) -> Traceable:
    def run(hidden: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if cut_padding:
            count: Any = (positions >= 0).sum().item()
            torch._check(count >= 1)
            torch._check(count <= tokens)
            hidden, positions = hidden.narrow(0, 0, count), positions.narrow(1, 0, count)
        output: Tensor = decoder.blocks[0](
            hidden, decoder.rotations, Placement(positions, slots), LayerCache(keys, values)
        )
        return F.pad(output, (0, 0, 0, tokens - count)) if cut_padding else output

    cache = decoder.empty_cache()[0]
    inputs = {
        "hidden": _hidden(decoder, tokens),
        "positions": _integers(1, tokens),
        "slots": _integers(1),
        "cache.{layer}.keys": cache.keys,
        "cache.{layer}.values": cache.values,
    }
    return _borrowing(decoder, ("rotations", "blocks.0."), run, inputs, "hidden")


def _sample(decoder: Decoder, tokens: int) -> Traceable:
    from torchchat.models.sampling.cuda import draw
    from torchchat.models.sampling.state import SamplerState

    vocab_size = decoder.config.vocab_size
    state = SamplerState.empty(vocab_size, decoder.context_length, torch.device("meta"))
    module = _Function(lambda logits, *fields: draw(logits, SamplerState(*fields)))
    return Traceable(
        module, {"logits": torch.zeros(tokens, vocab_size)} | state._asdict(), ("candidate_counts",)
    )
