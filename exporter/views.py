"""Each kind of program as a view of the one decoder, in the form that torch.export takes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchchat.models.artifact.manifest import Program
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.cpu import attend_in_slot
from torchchat.models.attention.rule import AttentionRule
from torchchat.models.batch_sizes import LARGEST_BATCH_SIZE
from torchchat.models.decoder import Decoder
from torchchat.quantize.plan import Plan

_EXAMPLE_TOKENS = 256  # what Inductor tunes a size for that is left open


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


def traceable(decoder: Decoder, plan: Plan, program: Program) -> Traceable:
    on_cpu = plan.device_type == "cpu"
    with torch.device("meta"):
        if program.kind == "stock":
            return _stock(decoder, program.tokens, plan.layer_groups if on_cpu else None)
        if program.kind == "block":
            assert program.tokens is not None
            layer = min(program.layers, default=0)
            # CPU code checks a slot against this count, and so admits any pool. CUDA code takes no count.
            slots = LARGEST_BATCH_SIZE["cpu"] if on_cpu and program.sequences > 1 else 1
            shape = (program.sequences, program.tokens)
            view = _block(decoder, layer, shape, slots, cut_padding=on_cpu and program.tokens > 1)
            if on_cpu and program.sequences > 1:
                _share_attention(decoder.blocks[layer], view.subroutines)
            return view
        make = {"embed": _embed, "head": _head, "sample": _sample}[program.kind]
        view = make(decoder, program.tokens or _EXAMPLE_TOKENS)
    if program.tokens:
        return view
    rows = torch.export.Dim("rows", min=1, max=1 << 16)
    axis = 1 if program.kind == "embed" else 0
    shapes = tuple(None if "." in name else {axis: rows} for name in view.inputs)
    return replace(view, dynamic_shapes=(shapes,))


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

    def __init__(self, decoder: Decoder, calls: list[tuple[str, list[str]]]) -> None:
        """Each call is a subroutine's name and its inputs: one for each layer, then the head's."""
        super().__init__(decoder)
        self._calls = calls

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        config = self.decoder.config
        known = dict(self.named_parameters()) | dict(self.named_buffers())
        known |= {"hidden": self.decoder.embed(tokens), "positions": input_pos[None]}
        for name, inputs in self._calls:
            width = config.vocab_size if name == "head" else config.width
            known["hidden"] = call_subroutine(name, [known[each] for each in inputs], width)
        return known["hidden"][None]


def _integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)


def _hidden(decoder: Decoder, tokens: int) -> Tensor:
    return torch.zeros(tokens, decoder.config.width, dtype=decoder.activation_dtype)


def _stock(decoder: Decoder, tokens: int | None, groups: tuple[tuple[int, ...], ...] | None) -> Traceable:
    """With `groups`, each of those sets of layers calls one subroutine."""
    context_length = decoder.context_length
    example = tokens or min(context_length, _EXAMPLE_TOKENS)
    inputs = {"tokens": _integers(1, example), "input_pos": _integers(example)}
    length = torch.export.Dim("length", min=1, max=context_length)
    dynamic_shapes = None if tokens else ({1: length}, {0: length})
    if groups is None:
        return Traceable(_Stock(decoder), inputs, ("logits",), dynamic_shapes)
    views = {f"block_{group[0]}": _block(decoder, group[0], (1, 1), 1, cut_padding=False) for group in groups}
    names = {layer: name for name, group in zip(views, groups, strict=True) for layer in group}
    views["head"] = _head(decoder, 1)
    calls = [
        (name, [each.format(layer=layer) for each in views[name].inputs])
        for layer, name in [*sorted(names.items()), (0, "head")]
    ]
    subroutines = {name: view.module for name, view in views.items()}
    return Traceable(_StockOfSubroutines(decoder, calls), inputs, ("logits",), dynamic_shapes, subroutines)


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

    named = {re.sub(r"blocks\.\d+", "blocks.{layer}", name): tensor for name, tensor in weights.items()}
    return Traceable(_Function(run), inputs | named, (output,))


def _embed(decoder: Decoder, tokens: int) -> Traceable:
    return _borrowing(decoder, ("embedding.",), decoder.embed, {"tokens": _integers(1, tokens)}, "hidden")


def _head(decoder: Decoder, tokens: int) -> Traceable:
    prefixes = ("norm", "embedding." if decoder.head is None else "head.")
    return _borrowing(decoder, prefixes, decoder.logits, {"hidden": _hidden(decoder, tokens)}, "logits")


def _block(decoder: Decoder, layer: int, shape: tuple[int, int], slots: int, cut_padding: bool) -> Traceable:
    sequences, tokens = shape

    def run(hidden: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if cut_padding:
            count: Any = (positions >= 0).sum().item()
            torch._check(count >= 1)
            torch._check(count <= tokens)
            hidden, positions = hidden.narrow(0, 0, count), positions.narrow(1, 0, count)
        output: Tensor = decoder.blocks[layer](
            hidden, decoder.rotations, Placement(positions, slots), LayerCache(keys, values)
        )
        return F.pad(output, (0, 0, 0, tokens - count)) if cut_padding else output

    cache = decoder.empty_cache(slots)[0]
    inputs = {
        "hidden": _hidden(decoder, sequences * tokens),
        "positions": _integers(sequences, tokens),
        "slots": _integers(sequences),
        "cache.{layer}.keys": cache.keys,
        "cache.{layer}.values": cache.values,
    }
    return _borrowing(decoder, ("rotations", f"blocks.{layer}."), run, inputs, "hidden")


def _share_attention(block: Any, subroutines: dict[str, nn.Module]) -> None:
    """The rows of a step call one subroutine, so that compile time does not grow with their number."""

    def attend_row(
        queries: Tensor, positions: Tensor, slot: Tensor, rule: AttentionRule, cache: LayerCache
    ) -> Tensor:
        def run(
            queries: Tensor,
            positions: Tensor,
            slot: Tensor,
            keys: Tensor,
            values: Tensor,
            variant: Tensor | None = None,
        ) -> Tensor:
            return attend_in_slot(
                queries, positions, slot, rule._replace(variant=variant), LayerCache(keys, values)
            )

        subroutines["attend_row"] = _Function(run)
        inputs = [queries, positions, slot, *cache, *([] if rule.variant is None else [rule.variant])]
        attended: Tensor = call_subroutine("attend_row", inputs, queries[0].numel())
        return attended

    block.kernels = replace(block.kernels, attend=partial(block.kernels.attend, attend_row=attend_row))


def _sample(decoder: Decoder, tokens: int) -> Traceable:
    from torchchat.models.sampling.cuda import draw
    from torchchat.models.sampling.state import DeviceRows, SamplerState

    vocab_size = decoder.config.vocab_size
    state = DeviceRows(tokens, vocab_size, decoder.context_length, torch.device("meta")).state
    module = _Function(lambda logits, *fields: draw(logits, SamplerState(*fields)))
    return Traceable(
        module, {"logits": torch.zeros(tokens, vocab_size)} | state._asdict(), ("candidate_counts",)
    )
