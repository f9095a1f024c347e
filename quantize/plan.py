"""A recipe applied to an architecture: every tensor's format, before any weight is read."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from torchchat.models.config import ModelConfig, Role
from torchchat.models.decoder import REFERENCE_KERNELS, Decoder, Kernels
from torchchat.models.description import Description, StoredGroup
from torchchat.models.errors import TorchchatError
from torchchat.models.matrix import Matrix
from torchchat.models.parameters import BLOCK_MATRICES
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.formats.float8 import Float8Matrix
from torchchat.quantize.formats.interleaved import InterleavedMatrix
from torchchat.quantize.kept import kept_schemes, source_notices
from torchchat.quantize.kernels.packings import packing_for
from torchchat.quantize.mixing import budget_notices, ruled_schemes, stored_bytes, widened_schemes
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.scheme import Scheme

DEFAULT_CONTEXT_LIMIT = 8192


@dataclass(frozen=True)
class Plan:
    """All that compiled code depends on. Weights of the same architecture share a plan."""

    config: ModelConfig
    context_length: int
    dtype: str
    device_type: str
    schemes: dict[Role, Scheme | None]
    kept: dict[str, Scheme] = field(default_factory=dict)  # by matrix: formats that the checkpoint brings
    overrides: dict[str, Scheme | None] = field(default_factory=dict)  # by full name, as in blocks.3.qkv

    def scheme(self, matrix: str) -> Scheme | None:
        usual = self.kept.get(matrix.rpartition(".")[2], self.schemes[_role(matrix)])
        return self.overrides.get(matrix, usual)

    @property
    def layer_groups(self) -> tuple[tuple[int, ...], ...]:
        """The layers whose matrices have equal formats, so that one compiled block serves them all."""
        groups: dict[tuple[Scheme | None, ...], list[int]] = defaultdict(list)
        for layer in range(self.config.layers):
            groups[tuple(self.scheme(f"blocks.{layer}.{name}") for name in BLOCK_MATRICES)].append(layer)
        return tuple(map(tuple, groups.values()))

    def decoder(self, tuned: bool) -> Decoder:
        """A decoder on the meta device, with the device's tuned kernels or their plain twins."""
        kernels = self._tuned_kernels() if tuned else REFERENCE_KERNELS
        with torch.device("meta"):
            return Decoder(
                self.config, self.context_length, getattr(torch, self.dtype), self._matrix, kernels
            )

    def _tuned_kernels(self) -> Kernels:
        """Imported on demand, since only CUDA builds of torch come with Triton."""
        if self.device_type == "cuda":
            from torchchat.quantize.kernels.cuda import KERNELS

            return KERNELS
        from torchchat.quantize.kernels.cpu import kernels

        return kernels(precise=self.dtype != "bfloat16")

    def _matrix(self, name: str, rows: int, columns: int) -> Matrix:
        scheme = self.scheme(name)
        if scheme is None:
            return FloatMatrix(rows, columns, getattr(torch, self.dtype))
        if scheme.floating:
            return Float8Matrix(rows, columns)
        group_size = scheme.group_size or 0
        packing = packing_for(self.device_type, scheme.bits, group_size)
        interleaved = self.device_type == "cpu" and packing.planes == 4
        form = InterleavedMatrix if interleaved else IntegerMatrix
        matrix = form(rows, columns, packing, group_size, scheme.symmetric)
        matrix.int8_activations, matrix.method = scheme.int8_activations, scheme.method
        return matrix


def _role(matrix: str) -> Role:
    return "head" if matrix == "head" else "embedding" if matrix == "embedding" else "layer"


def make_plan(config: ModelConfig, recipe: Recipe, device: torch.device, context_length: int | None) -> Plan:
    """`recipe` has been through `resolve_settings`."""
    assert recipe.dtype is not None
    if context_length is None:
        context_length = min(config.natural_context_length, DEFAULT_CONTEXT_LIMIT)
    if not 2 <= context_length <= config.context_length:
        raise TorchchatError(
            f"--max-seq-length {context_length} is outside what this model was made for. "
            f"Give a length from 2 to {config.context_length}."
        )
    roles: tuple[Role, ...] = ("layer", "head", "embedding")
    schemes = {role: _with_group_size(recipe.scheme_for(role), config) for role in roles}
    ruled = ruled_schemes(recipe.rules, config)
    overrides = {name: _with_group_size(scheme, config) for name, scheme in ruled.items()}
    for scheme in recipe.schemes:
        if scheme.floating and device.type != "cuda":
            raise TorchchatError("linear:fp8 runs only on a GPU. Use --device cuda, or linear:int8.")
        if scheme.int8_activations and device.type == "cuda":
            nearest = f"linear:int{scheme.bits}"
            raise TorchchatError(f"{scheme.linear_key} runs only on a CPU. Use --device cpu, or {nearest}.")
    if config.tied_head and schemes["embedding"] and schemes["head"]:
        rounded = schemes["head"].int8_activations
        schemes["embedding"] = replace(schemes["embedding"], int8_activations=rounded)
    if config.tied_head and schemes["embedding"] is None:
        head = schemes["head"]
        # A tied matrix is the most sensitive one, so a blanket linear:int4 leaves it 8 bits.
        blanket_int4 = head is not None and not head.symmetric and head == schemes["layer"]
        schemes["embedding"] = Scheme(8, 0, True) if blanket_int4 else head
    return Plan(config, context_length, recipe.dtype, device.type, schemes, overrides=overrides)


def plan_source(
    source: ModelSource, recipe: Recipe, device: torch.device, context_length: int | None
) -> Plan:
    """The recipe's plan, with a 4-bit checkpoint's own formats wherever the recipe asks for no other.

    A budget is spent here, which takes the weights.
    """
    plan = make_plan(source.config, recipe, device, context_length)
    uses_fp8 = any(scheme.floating for scheme in recipe.schemes)
    if uses_fp8 and torch.cuda.get_device_capability(device) < (8, 9):
        raise TorchchatError(
            "linear:fp8 needs an Ada or Hopper GPU (sm_89) or a later one, not a "
            f"{torch.cuda.get_device_name(device)}. Use linear:int8."
        )
    decoder = plan.decoder(tuned=False)
    plan = replace(plan, kept=kept_schemes(decoder, source, recipe))
    if recipe.budget is None:
        return plan

    def decoder_with(overrides: dict[str, Scheme | None]) -> Decoder:
        return replace(plan, overrides=plan.overrides | overrides).decoder(tuned=False)

    # Rules have the last word, and a checkpoint's own 4 bits would gain nothing from 8.
    narrow = {
        name: scheme
        for name, module in decoder.named_modules()
        if isinstance(module, Matrix) and name != "embedding" and name not in plan.overrides
        if (scheme := plan.scheme(name)) and scheme.bits == 4 and name.rpartition(".")[2] not in plan.kept
    }
    widened = widened_schemes(recipe.budget, narrow, decoder_with, source, device)
    return replace(plan, overrides=plan.overrides | widened)


def _with_group_size(scheme: Scheme | None, config: ModelConfig) -> Scheme | None:
    """Narrow models suffer most from rounding. Groups of 64 take 4.5 bits a weight, as GGUF's Q4_0 does."""
    if scheme is None or scheme.group_size is not None:
        return scheme
    return replace(scheme, group_size=128 if config.width >= 2048 else 32 if config.width % 64 else 64)


def describe(plan: Plan, source: ModelSource, recipe: Recipe) -> Description:
    decoder = plan.decoder(tuned=False)
    itemsize = decoder.dtype.itemsize
    tied = plan.config.tied_head
    sizes: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)  # unquantized and stored bytes
    for name, module in decoder.named_modules():
        tensors = list(module.parameters(recurse=False))
        if isinstance(module, Matrix):
            role = _role(name)
            form = _format_name(plan.scheme(name), plan.dtype)
            key = ("head", f"{form}, tied to the embedding") if tied and role == "embedding" else (role, form)
            sizes[key].append((module.rows * module.columns * itemsize, stored_bytes(module)))
        else:
            sizes["other", plan.dtype] += [(tensor.nbytes, tensor.nbytes) for tensor in tensors]
    stored = tuple(
        StoredGroup(role, form, len(pairs), sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs))
        for (role, form), pairs in sorted(sizes.items())
    )
    cache_bytes = sum(tensor.nbytes for layer in decoder.empty_cache() for tensor in layer)
    return Description(
        name=source.name,
        config=plan.config,
        random_weights=source.random_weights,
        recipe=replace(recipe, device=plan.device_type).without_paths().to_json(),
        dtype=plan.dtype,
        device_type=plan.device_type,
        context_length=plan.context_length,
        stored=stored,
        cache_bytes=cache_bytes,
        file_flags=source.file_flags,
        notices=source_notices(decoder, source) + budget_notices(plan.overrides, recipe, plan.config),
    )


def _format_name(scheme: Scheme | None, dtype: str) -> str:
    if scheme is None:
        return dtype
    grouping = f"in groups of {scheme.group_size}" if scheme.group_size else "with a scale for each row"
    return (
        f"{'fp' if scheme.floating else 'int'}{scheme.bits} {grouping}"
        + ", on int8 activations" * scheme.int8_activations
    )
