"""Gives a CPU program's small buffers one allocation."""

import math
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

_LARGEST_POOLED_BUFFER = 1 << 20  # bytes


def pool_small_buffers(plan_reuse: Any, wrapper: Any) -> None:
    """Small buffers that only generated loops touch become offsets in one scratch tensor.

    As tensors of their own, making and freeing them takes a third of a small model's decode step.
    """
    plan_reuse(wrapper)
    graphs = [V.graph, *(line.graph for line in wrapper.lines if isinstance(line, EnterSubgraphLine))]
    tensors = {name for graph in graphs for name in graph.get_output_names()}  # those that must stay tensors
    for operation in (operation for graph in graphs for operation in graph.operations):
        if isinstance(operation, ir.ExternKernel):
            operands: Any = (*operation.inputs, *operation.get_outputs())
            tensors |= {*operation.get_read_names(), *(operand.get_name() for operand in operands)}
    for line in reversed(wrapper.lines):
        if isinstance(line, ReuseLine | ReinterpretLine) and line.reused_as.get_name() in tensors:
            tensors.add(line.node.get_name())

    offsets: dict[str, Any] = {}
    total, lines = 0, []
    for line in wrapper.lines:
        name = (
            line.node.get_name()
            if isinstance(line, MemoryPlanningLine | FreeLine) and hasattr(line, "node")
            else ""
        )
        if isinstance(line, AllocateLine) and name not in tensors:
            count = V.graph.sizevars.shape_env.bound_sympy(
                V.graph.get_allocation_storage_size(line.node)
            ).upper
            if (size := count * line.node.get_dtype().itemsize) <= _LARGEST_POOLED_BUFFER:
                offsets[name], total = total, total + 64 * math.ceil(size / 64)
        elif isinstance(line, ReuseLine) and name in offsets:
            offsets[line.reused_as.get_name()] = offsets[name]
        elif isinstance(line, ReinterpretLine) and name in offsets:
            offsets[line.reused_as.get_name()] = (
                offsets[name] + line.layout.view.get_layout().offset * line.layout.dtype.itemsize
            )
        elif isinstance(line, KernelCallLine):
            arguments = [
                f"({kind})(scratch + {cexpr(offsets[x])})"
                if x in offsets
                else f"({kind})({x}.data_ptr())"
                if "*" in kind
                else str(x)
                for x, kind in zip(line.call_args, line.arg_types, strict=True)
            ]
            line = wrapper.wrap_kernel_call(line.kernel_name, arguments)
        if name not in offsets:
            lines.append(line)
    wrapper.lines = [
        f"std::unique_ptr<char[]> pool(new char[{total + 64}]);",
        "char* scratch = pool.get() + -(uintptr_t)pool.get() % 64;",
        *lines,
    ]
