"""What the CPU kernels need of Inductor's C++ back end, for the length of one compilation."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor
from torch import Tensor
from torch._inductor import config, cpp_builder
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.wrapper import (
    AllocateLine,
    EfficientPeakEstimate,
)
from torch._inductor.graph import GraphLowering

from torchchat.exporter.aoti.buffer_pool import pool_small_buffers
from torchchat.exporter.aoti.patching import replace

_CPU_LOOP_OPTIONS: dict[str, Any] = {
    "cpp.dynamic_threads": True,
    "cpp.threads": 16,  # only decides how many loops are collapsed; the real count is chosen at run time
    "cpp.min_chunk_size": 1,
    "cpp.max_horizontal_fusion_size": 12,  # more accumulators would not fit the registers
    "cpp.enable_floating_point_contract_flag": "fast",
}
_SMALLEST_PARALLEL_LOOP = 4096  # iterations


@contextmanager
def cpu_loop_tuning() -> Iterator[None]:
    """It changes the kernels' speed, and their results only by rounding."""

    def flags(original: Any, options: Any) -> list[str]:
        # Inductor leaves loops over int16 scalar, for the compiler to vectorize.
        # GCC does that badly to a loop of 8 if it has unrolled it first.
        kept = [flag for flag in original(options) if flag != "fno-tree-loop-vectorize"]
        return [*kept, "w", "-param=max-completely-peel-times=4"]

    def load(original: Any, kernel: Any, name: str, index: Any, dtype: torch.dtype, *mask: Any) -> Any:
        # Given a count, even a whole vector of integers is copied through the stack.
        line, count = original(kernel, name, index, dtype, *mask), kernel.tiling_factor
        return line.replace(f", static_cast<int64_t>({count}))", ")") if dtype == torch.int32 else line

    def exp(x: Any) -> str:
        # Inlined, where a call spills every register. It is good to 20 ULP, but would lose a NaN.
        return f"({x}.exp_u20() | {x}.isnan())"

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
        stack.enter_context(patch.object(cpp.CppVecOverrides, "exp", staticmethod(exp)))
        for owner, name, replacement in (
            (cpp_builder.BuildOptionsBase, "get_cflags", flags),
            (cpp.CppVecKernel, "_get_vec_load_line", load),
            (cpp.CppKernel, "decide_parallel_depth", parallel_depth),
            (cpp.CppKernel, "need_use_acc_helper", lambda *_: False),  # a cascade of partial sums
            # Loops are fused by the bytes that they share, and a size read at run time would count as none.
            (GraphLowering, "get_dep_size_hint", lambda original, *args, **kw: original(*args, **kw) or 4096),
            (CppWrapperCpu, "memory_plan_reuse", pool_small_buffers),
            (cpp.WorkSharing, "single", begin_serial),
            (cpp.WorkSharing, "parallel", begin_parallel),
            # Reuse every buffer: the estimate of peak memory cannot see into subroutines.
            (AllocateLine, "should_reuse_buffer", lambda *_: True),
            (EfficientPeakEstimate, "update_peak_between", lambda *_: None),
        ):
            stack.callback(setattr, owner, name, replace(owner, name, replacement))
        yield


def cpu_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """For `torch.compile`: Inductor, tuned as for an export."""
    with cpu_loop_tuning():
        return torch._inductor.compile(graph, inputs)


def any_length(tensor: Tensor, dimension: int) -> None:
    """For `torch.compile`: one variant serves all lengths above 1 of that dimension."""
    if tensor.shape[dimension] > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
