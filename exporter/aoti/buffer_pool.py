"""Gives a CPU program's small buffers one allocation."""

from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import (
    AllocateLine,
    EnterSubgraphLine,
    FreeLine,
    KernelCallLine,
    MemoryPlanningLine,
    ReinterpretLine,
    ReuseLine,
)
from torch._inductor.virtualized import V

from torchchat.models.alignment import round_up

_LARGEST_POOLED_BUFFER = 1 << 20  # bytes


def pool_small_buffers(plan_reuse: Any, wrapper: Any) -> None:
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
                offsets[name], total = total, total + round_up(size, 64)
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
