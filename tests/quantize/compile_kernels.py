"""Compiles every Triton kernel for the GPU generation in argv, with no GPU, and prints what each needs."""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from torchchat.exporter.programs import list_programs
from torchchat.exporter.views import traceable
from torchchat.models.compiling import launching
from torchchat.models.sources.source import open_model
from torchchat.quantize.plan import make_plan
from torchchat.quantize.recipe import parse_recipe, resolve_settings

GENERATION = int(sys.argv[1])


def compile_instead_of_running(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in kernel.arg_names}
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {param.name: arguments[param.name] for param in kernel.params if param.is_constexpr}
    signature = {
        name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if "*" in kind
    }
    binary = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", GENERATION, 32), options
    )
    chains = "griddepcontrol" in binary.asm["ptx"]
    print(json.dumps({"name": kernel.__name__, "shared_bytes": binary.metadata.shared, "chains": chains}))


JITFunction.run = compile_instead_of_running
launching.chained_kernel_prefix = lambda device: "chained_" if GENERATION >= 90 else None
recipe, _ = resolve_settings(parse_recipe('{"linear:int4": {}}'), "bf16", "cuda")
config = replace(open_model("llama3", random_weights=True).config, layers=1)
plan = make_plan(config, recipe, torch.device("cuda"), None)
for listed in list_programs(plan, dynamic_shapes=False):
    if listed.name in ("block-1x1", "block-8x1", "block-1x128", "block-1x2048", "sample-1xany"):
        program = traceable(plan.decoder(tuned=True), plan, listed)
        program.module(*program.inputs.values())
