"""torch.export and AOTInductor. Every private torch API that building needs is used here.

`prepare` changes torch for the whole process, so only a compile worker calls it.
"""

import math
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa, ir, lowering
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.wrapper import (
    AllocateLine,
    EfficientPeakEstimate,
    EnterSubgraphLine,
    ExitSubgraphLine,
    FreeLine,
    KernelCallLine,
    MemoryPlanningLine,
    ReinterpretLine,
    ReuseLine,
)
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from torchchat.exporter.compiled import Compiled, Constant
from torchchat.exporter.programs import Traceable
from torchchat.models.artifact.container import CLOSING_MARK
from torchchat.models.artifact.manifest import Target

_OPTIONS: dict[str, Any] = {
    "always_keep_tensor_constants": True,  # or small weights would be written into the code
    "aot_inductor.compile_wrapper_opt_level": "O0",  # the wrapper only calls kernels
    "compile_threads": 1,  # the workers are the parallelism
}
_DEVICE_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"aot_inductor.precompile_headers": False},
    "cuda": {
        "aot_inductor.embed_kernel_binary": True,
        "aot_inductor.precompile_headers": False,
        "triton.autotune_pointwise": False,
    },
}
_CPU_LOOP_OPTIONS: dict[str, Any] = {
    "cpp.dynamic_threads": True,
    "cpp.threads": 16,  # only decides how many loops are collapsed; the real count is chosen at run time
    "cpp.min_chunk_size": 1,
    "cpp.max_horizontal_fusion_size": 8,  # more accumulators would not fit the registers
    "cpp.enable_floating_point_contract_flag": "fast",
}
_SMALLEST_PARALLEL_LOOP = 4096  # iterations
_LARGEST_POOLED_BUFFER = 1 << 20  # bytes
_X86_MARCH = {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}
_CPU_CONSTANT_ALIGNMENT = 64


def prepare(target: Target, header_cache: Path) -> None:
    codecache._HEADER_DIR = str(header_cache)
    codecache._HEADER_LOCK_DIR = str(header_cache / "locks")
    if target.machine == "x86_64":
        _pin_instruction_set(target.instruction_set)
    if target.device_type == "cuda":
        _remember_kernel_analyses()
        _honour_register_limits()


def _pin_instruction_set(name: str) -> None:
    """Build for the level that the manifest names, not for this very host, and skip the slow probes."""
    vector_sets = {"avx512": [cpu_vec_isa.VecAVX512()], "avx2": [cpu_vec_isa.VecAVX2()]}.get(name, [])
    config.cpp.vec_isa_ok = True
    _replace(cpu_vec_isa, "valid_vec_isa_list", lambda _: vector_sets)
    march = f"march={_X86_MARCH.get(name, 'x86-64')}"
    _replace(
        cpp_builder.BuildOptionsBase,
        "get_cflags",
        lambda original, options: [march if flag == "march=native" else flag for flag in original(options)],
    )


def _remember_kernel_analyses() -> None:
    """To learn what a Triton kernel writes, torch builds its IR again at every call in every pass."""
    modules: dict[str, Any] = {}
    functions: dict[int, Any] = {}

    def generate(original: Any, kernel: Any, arguments: dict[str, Any], descriptors: Any) -> Any:
        # Impure assembly would make every input count as written. Chaining's touches no tensor.
        arguments = arguments | ({"CHAINED": False} if "CHAINED" in arguments else {})
        constants = {name: value for name, value in arguments.items() if isinstance(value, int | float | str)}
        key = f"{kernel.fn.__name__} {constants}"  # each call has its own wrapper around the kernel
        if key not in modules:
            modules[key] = original(kernel, arguments, descriptors)
        return modules[key]

    def parse(original: Any, module: Any) -> Any:
        if id(module) not in functions:
            functions[id(module)] = original(module)
        return functions[id(module)]

    _replace(triton_kernel_wrap, "generate_ttir", generate)
    _replace(triton_kernel_wrap, "ttir_to_functions", parse)


def _honour_register_limits() -> None:
    """Inductor has no way to pass Triton's `maxnreg`, so a kernel states it as its REGISTERS argument."""
    import triton

    def compile_kernel(original: Any, source: Any, target: Any, options: dict[str, Any]) -> Any:
        if "REGISTERS" in (names := source.fn.arg_names):
            options = options | {"maxnreg": source.constants[(names.index("REGISTERS"),)]}
        return original(source, target, options)

    _replace(triton, "compile", compile_kernel)


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """`replacement` is given the original first. Returns the original."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))
    return original


@contextmanager
def _cpu_loop_tuning() -> Iterator[None]:
    """What the CPU kernels need of Inductor's C++ back end. It changes their speed, not their results."""

    def flags(original: Any, options: Any) -> list[str]:
        # Inductor leaves loops over int16 scalar, for the compiler to vectorize.
        # GCC does that badly to a loop of 8 if it has unrolled it first.
        kept = [flag for flag in original(options) if flag != "fno-tree-loop-vectorize"]
        return [*kept, "-param=max-completely-peel-times=4"]

    def load(original: Any, kernel: Any, name: str, index: Any, dtype: torch.dtype, *mask: Any) -> Any:
        # Given a count, even a whole vector of integers is copied through the stack.
        line, count = original(kernel, name, index, dtype, *mask), kernel.tiling_factor
        return line.replace(f", static_cast<int64_t>({count}))", ")") if dtype == torch.int32 else line

    def parallel_depth(original: Any, kernel: Any, most: Any, threads: int) -> Any:
        # Sharing out a sum, or a short loop, costs more than it saves.
        if kernel.reduction_depth <= most.start_depth or kernel.size_hint() < _SMALLEST_PARALLEL_LOOP:
            return cpp.ParallelDepth(parallel_depth=0, start_depth=0)
        # The compiler cannot vectorize an innermost loop that is collapsed with others.
        outer = min(most.parallel_depth, max(1, len(kernel.call_ranges) - 1))
        return original(kernel, cpp.ParallelDepth(parallel_depth=outer, start_depth=0), threads)

    # A run of serial loops goes to one thread, with one barrier after them all and not one after each.
    def begin_serial(_: Any, region: Any) -> bool:
        if region.in_parallel:
            region.code.writeline("#pragma omp master")
        region.needs_barrier = region.in_parallel
        return bool(region.in_parallel)

    def begin_parallel(original: Any, region: Any, threads: int) -> None:
        if vars(region).pop("needs_barrier", False) and region.in_parallel:
            region.code.writeline("#pragma omp barrier")
        original(region, threads)

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # both are widened to float32
        stack.enter_context(config.patch(_CPU_LOOP_OPTIONS))
        for owner, name, replacement in (
            (cpp_builder.BuildOptionsBase, "get_cflags", flags),
            (cpp.CppVecKernel, "_get_vec_load_line", load),
            (cpp.CppKernel, "decide_parallel_depth", parallel_depth),
            (cpp.CppKernel, "need_use_acc_helper", lambda *_: False),  # a cascade of partial sums
            # Loops are fused by the bytes that they share, and a size read at run time would count as none.
            (GraphLowering, "get_dep_size_hint", lambda original, *args, **kw: original(*args, **kw) or 4096),
            (CppWrapperCpu, "memory_plan_reuse", _pool_small_buffers),
            (cpp.WorkSharing, "single", begin_serial),
            (cpp.WorkSharing, "parallel", begin_parallel),
            # Reuse every buffer: the estimate of peak memory cannot see into subroutines.
            (AllocateLine, "should_reuse_buffer", lambda *_: True),
            (EfficientPeakEstimate, "update_peak_between", lambda *_: None),
        ):
            stack.callback(setattr, owner, name, _replace(owner, name, replacement))
        yield


def _pool_small_buffers(plan_reuse: Any, wrapper: Any) -> None:
    """Small buffers that only generated loops touch become offsets in one block of scratch memory.

    As tensors of their own, making and freeing them takes a quarter of a small model's decode step.
    """
    plan_reuse(wrapper)
    tensors, shape_env = _needed_as_tensors(wrapper.lines), V.graph.sizevars.shape_env
    offsets: dict[str, Any] = {}

    def argument(name: Any, kind: str) -> str:
        if name in offsets:
            return f"({kind})(scratch + {cexpr(offsets[name])})"
        return f"({kind})({name}.data_ptr())" if "*" in kind else str(name)

    total, lines = 0, []
    for line in wrapper.lines:
        about_buffer = isinstance(line, MemoryPlanningLine | FreeLine) and hasattr(line, "node")
        name = line.node.get_name() if about_buffer else ""
        if isinstance(line, AllocateLine) and name not in tensors:
            count = shape_env.bound_sympy(V.graph.get_allocation_storage_size(line.node)).upper
            if (size := count * line.node.get_dtype().itemsize) <= _LARGEST_POOLED_BUFFER:
                offsets[name], total = total, total + 64 * math.ceil(size / 64)
        elif isinstance(line, ReuseLine) and name in offsets:
            offsets[line.reused_as.get_name()] = offsets[name]
        elif isinstance(line, ReinterpretLine) and name in offsets:  # a part of a concatenation
            part: Any = line.layout
            start = part.view.get_layout().offset * part.dtype.itemsize
            offsets[line.reused_as.get_name()] = offsets[name] + start
        elif isinstance(line, KernelCallLine):
            arguments = list(map(argument, line.call_args, line.arg_types))
            line = wrapper.wrap_kernel_call(line.kernel_name, arguments)
        if name not in offsets:
            lines.append(line)
    wrapper.lines = [
        f"std::unique_ptr<char[]> pool(new char[{total + 64}]);",
        "char* scratch = pool.get() + -(uintptr_t)pool.get() % 64;",
        *lines,
    ]


def _needed_as_tensors(lines: list[Any]) -> set[str]:
    """Outputs, the operands of torch's own operators, and the buffers whose memory those take over."""
    graphs = [V.graph, *(line.graph for line in lines if isinstance(line, EnterSubgraphLine))]
    names = {name for graph in graphs for name in graph.get_output_names()}
    for operation in (operation for graph in graphs for operation in graph.operations):
        if isinstance(operation, ir.ExternKernel):
            operands: Any = (*operation.inputs, *operation.get_outputs())
            names |= {*operation.get_read_names(), *(operand.get_name() for operand in operands)}
    for line in reversed(lines):
        if isinstance(line, ReuseLine | ReinterpretLine) and line.reused_as.get_name() in names:
            names.add(line.node.get_name())
    return names


def cpu_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """For `torch.compile`: Inductor, tuned as for an export."""
    with _cpu_loop_tuning():
        return torch._inductor.compile(graph, inputs)


def any_length(tensor: Tensor, dimension: int) -> None:
    """For `torch.compile`: one variant serves all lengths above 1 of that dimension."""
    if tensor.shape[dimension] > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


class _Subroutine:
    """Lowered once, and written as a C++ lambda where it is first called.

    If the number of tokens is open, the lambda has a second body, for one token.
    """

    def __init__(self, name: str, module: nn.Module, examples: list[Tensor]) -> None:
        self.name, self._tokens, self._defined = name, examples[0].shape[0], False
        self._inputs = [f"input_{index}" for index in range(len(examples))]
        self._bodies = [self._lower(name, module, examples)]
        if isinstance(self._tokens, torch.SymInt):
            with V.fake_mode:
                single = [t.new_empty([n if isinstance(n, int) else 1 for n in t.shape]) for t in examples]
            self._bodies.append(self._lower(f"{name}_single", module, single))

    @staticmethod
    def _lower(name: str, module: nn.Module, examples: list[Tensor]) -> Any:
        with V.fake_mode, enable_python_dispatcher():
            traced = make_fx(lambda *inputs: (module(*inputs),), select_decomp_table())(*examples)
        flat = torch.fx.GraphModule(traced, traced.graph)
        flat.graph.eliminate_dead_code()
        graph = V.graph.make_subgraph(flat, examples, name)
        with V.set_graph_handler(graph):
            graph.run(*examples)
        return ir.Subgraph(name=name, graph_module=flat, graph=graph)

    def define(self, wrapper: Any) -> None:
        if self._defined:
            return
        self._defined = True
        parameters = ", ".join(f"AtenTensorHandle {name}" for name in self._inputs)
        wrapper.writeline(f"auto {self.name} = [&]({parameters}) {{")
        wrapper.writeline("RAIIAtenTensorHandle result;")
        openings = ["{"] if len(self._bodies) == 1 else [f"if ({self._tokens} > 1) {{", "else {"]
        for opening, body in zip(openings, self._bodies, strict=True):
            wrapper.writeline(opening)
            wrapper.writeline(EnterSubgraphLine(wrapper, body.graph))
            wrapper.codegen_subgraph(body, self._inputs, ["result"])
            wrapper.writeline(ExitSubgraphLine(wrapper))
            wrapper.writeline("}")
        wrapper.writeline("return result; };")


class _SubroutineCall(ir.ExternKernelAlloc):
    subroutine: _Subroutine

    def codegen(self, wrapper: Any) -> None:
        self.subroutine.define(wrapper)
        arguments = ", ".join(self.codegen_args())
        wrapper.writeline(f"RAIIAtenTensorHandle {self.get_name()} = {self.subroutine.name}({arguments});")


def _lower_subroutines(modules: Mapping[str, nn.Module]) -> None:
    lowered: dict[str, _Subroutine] = {}

    def lower(name: str, inputs: list[Any], width: int) -> Any:
        if name not in lowered:
            nodes: Any = V.graph.current_node.args[1]
            examples = [node.meta["val"] for node in nodes]
            lowered[name] = _Subroutine(name, modules[name], examples)
        inputs = [ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(x)) for x in inputs]
        hidden = inputs[0]
        layout = ir.FixedLayout(hidden.get_device(), hidden.get_dtype(), [hidden.get_size()[0], width])
        call = _SubroutineCall(layout, inputs)
        call.subroutine = lowered[name]
        return ir.TensorBox.create(call)

    lowering.lowerings[torch.ops.torchchat.call_subroutine.default] = lower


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
        _OPTIONS | _DEVICE_OPTIONS[device.type] | {"aot_inductor.output_path": str(folder / "program.so")}
    )
    constants: list[Constant] = []

    def link_without_weights(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        offset = 0
        for key, tensor in graph.constants.items():
            name = graph.dynamo_flat_name_to_original_fqn.get(key, graph.allocated_constant_name[key])
            assert name in owned, f"{name} is a constant of the compiler's own, which export does not store"
            alignment = 1 if device.type == "cuda" else _CPU_CONSTANT_ALIGNMENT
            constants.append(Constant(name, offset, math.ceil(tensor.nbytes / alignment) * alignment))
            offset += constants[-1].size
        with config.patch(
            {"aot_inductor.package_constants_in_so": False, "aot_inductor.force_mmap_weights": True}
        ):
            return original(graph, *args, **kwargs)

    linker = codecache.AotCodeCompiler.__dict__["compile"]
    if owned:
        _replace(codecache.AotCodeCompiler, "compile", link_without_weights)
    _lower_subroutines(program.subroutines)
    try:
        with torch.no_grad(), _cpu_loop_tuning() if device.type == "cpu" else nullcontext():
            exported = torch.export.export(program.module, inputs, dynamic_shapes=program.dynamic_shapes)
            path = torch._inductor.aot_compile(exported.module(check_guards=False), inputs, options=options)
    finally:
        codecache.AotCodeCompiler.compile = linker  # type: ignore[method-assign]
    compiled = Compiled(Path(str(path)).read_bytes(), tuple(constants))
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
        tensors.append(torch.empty(0, dtype=template.dtype, device=device).set_(storage, 0, template.shape))
    return tensors


def _expecting_weights(compiled: Compiled) -> Compiled:
    """The library records the size of its file's tail and the tail's last word: put in the real ones."""
    recorded = struct.pack("<q", len(CLOSING_MARK)) + compiled.library[-len(CLOSING_MARK) :]
    assert compiled.library.count(recorded) == 1, "torch has changed how a library finds its weights"
    library = compiled.library.replace(recorded, struct.pack("<q", compiled.tail_size) + CLOSING_MARK)
    return Compiled(library, compiled.constants)
