"""Compiles one program. `prepare` changes torch for the whole process, so only a compile worker calls it."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from torchchat.exporter.aoti.cpu_loops import cpu_loop_tuning
from torchchat.exporter.aoti.patching import replace
from torchchat.exporter.aoti.prebuilt import share_headers, shared_interface
from torchchat.exporter.aoti.subroutines import lower_subroutines
from torchchat.exporter.aoti.triton_kernels import honour_register_limits, remember_kernel_analyses
from torchchat.exporter.compiled import Compiled, Constant
from torchchat.exporter.views import Traceable
from torchchat.models.alignment import round_up
from torchchat.models.artifact.library import CLOSING_MARK, with_tail
from torchchat.models.artifact.manifest import Target

_OPTIONS: dict[str, Any] = {
    "always_keep_tensor_constants": True,  # or small weights would be written into the code
    "aot_inductor.compile_wrapper_opt_level": "O0",  # the wrapper only calls kernels
    "compile_threads": 1,  # the workers are the parallelism
}
_CUDA_OPTIONS = {"aot_inductor.embed_kernel_binary": True, "triton.autotune_pointwise": False}
_X86_FLAGS = {
    "default": ["march=x86-64"],
    "avx2": ["march=x86-64-v3"],
    "avx512": ["march=x86-64-v4"],
    "avx512_vnni": ["march=x86-64-v4", "mavx512vnni"],  # the int16 multiply and its add become one
    "avx512_bf16": ["march=x86-64-v4", "mavx512vnni"],  # only oneDNN uses the rest
}
_CPU_CONSTANT_ALIGNMENT = 64


def prepare(target: Target) -> None:
    replace(  # torch leaves these unquoted, and its own folder may have a space in its path
        cpp_builder.BuildOptionsBase,
        "get_libraries_dirs",
        lambda original, options: list(map(shlex.quote, original(options))),
    )
    if target.machine == "x86_64":
        _pin_instruction_set(target.instruction_set)
    if target.device_type == "cuda":
        remember_kernel_analyses()
        honour_register_limits()
        config.aot_inductor.precompile_headers = False  # most programs have a core to themselves
    else:
        share_headers()


def _pin_instruction_set(name: str) -> None:
    """Build for the level that the manifest names, not for this very host, and skip the slow probes."""
    vector_sets = {"avx512": [cpu_vec_isa.VecAVX512()], "avx2": [cpu_vec_isa.VecAVX2()]}.get(
        name.partition("_")[0], []
    )
    config.cpp.vec_isa_ok = True
    replace(cpu_vec_isa.VecAVX512, "build_arch_flags", lambda _, isa: isa._arch_flags)  # not the host's bf16
    replace(cpu_vec_isa, "valid_vec_isa_list", lambda _: vector_sets)

    def flags(original: Any, options: Any) -> list[str]:
        pinned = {"march=native": _X86_FLAGS.get(name, _X86_FLAGS["default"])}  # a GPU has none
        return [new for flag in original(options) for new in pinned.get(flag, [flag])]

    replace(cpp_builder.BuildOptionsBase, "get_cflags", flags)


def compile_program(program: Traceable, device: torch.device, folder: Path) -> Compiled:
    """Compile with no weights at hand. A program that owns tensors reads them from the end of its file."""
    owned = dict(program.module.state_dict(keep_vars=True))
    tensors = _hollow([*owned.values(), *program.inputs.values()], device)
    for (name, old), new in zip(owned.items(), tensors, strict=False):
        path, _, attribute = name.rpartition(".")
        value = nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
        setattr(program.module.get_submodule(path), attribute, value)
    inputs = tuple(tensors[len(owned) :])
    options = (
        _OPTIONS
        | (_CUDA_OPTIONS if device.type == "cuda" else {})
        | {"aot_inductor.output_path": str(folder / "program.so")}
    )
    constants: list[Constant] = []

    def link_without_weights(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        offset = 0
        for key, tensor in graph.constants.items():
            name = graph.dynamo_flat_name_to_original_fqn.get(key, graph.allocated_constant_name[key])
            assert name in owned, f"{name} is a constant of the compiler's own, which export does not store"
            alignment = 1 if device.type == "cuda" else _CPU_CONSTANT_ALIGNMENT
            constants.append(Constant(name, offset, round_up(tensor.nbytes, alignment)))
            offset += constants[-1].size
        with config.patch(
            {"aot_inductor.package_constants_in_so": False, "aot_inductor.force_mmap_weights": True}
        ):
            return original(graph, *args, **kwargs)

    linker = codecache.AotCodeCompiler.__dict__["compile"]
    if owned:
        replace(codecache.AotCodeCompiler, "compile", link_without_weights)
    lower_subroutines(program.subroutines)
    names = {"inputs_info_": tuple(program.inputs), "outputs_info_": program.outputs}
    describe = replace(  # the C interface would call them arg0_1 and output0
        CppWrapperCpu,
        "write_input_output_info",
        lambda original, wrapper, kind, index, _: original(wrapper, kind, index, names[kind][index]),
    )
    try:
        with (
            torch.no_grad(),
            cpu_loop_tuning() if device.type == "cpu" else nullcontext(),
            shared_interface() if device.type == "cpu" and not owned else nullcontext(),
        ):
            exported = torch.export.export(program.module, inputs, dynamic_shapes=program.dynamic_shapes)
            built = torch._inductor.aot_compile(exported.module(check_guards=False), inputs, options=options)
    finally:
        codecache.AotCodeCompiler.compile = linker  # type: ignore[method-assign]
        CppWrapperCpu.write_input_output_info = describe  # type: ignore[method-assign]
    compiled = Compiled(Path(str(built)).read_bytes(), tuple(constants))
    return _expecting_weights(compiled) if owned else compiled


def _hollow(templates: list[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors of those shapes that all overlap in one buffer: the compiler needs addresses, not values."""
    gap = 256  # distinct addresses keep the compiler from merging them
    arena = torch.empty(
        max(t.nbytes for t in templates) + gap * len(templates), dtype=torch.uint8, device=device
    )
    tensors = []
    for index, template in enumerate(templates):
        storage: Any = torch._C._construct_storage_from_data_pointer(
            arena.data_ptr() + gap * index, device, template.nbytes
        )
        storage.arena = arena  # keeps the memory alive
        tensors.append(
            torch.empty(0, dtype=template.dtype, device=device).set_(
                storage, 0, template.shape, template.stride()
            )
        )
    return tensors


def _expecting_weights(compiled: Compiled) -> Compiled:
    empty_tail = len(CLOSING_MARK), compiled.library[-len(CLOSING_MARK) :]
    library = with_tail(compiled.library, empty_tail, (compiled.tail_size, CLOSING_MARK))
    return Compiled(library, compiled.constants)
