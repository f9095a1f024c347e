"""What all our Triton kernels share: how they are launched, and how they chain (see chaining.py)."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.chaining import chained_kernel_prefix


def launchable(kernel: Any) -> Any:
    """The kernel in the form that the current tracer, if any, can record."""
    return torch.library.wrap_triton(kernel) if torch.compiler.is_exporting() else kernel


def can_chain(tensor: Tensor) -> bool:
    """torch.compile would take the chaining instructions for writes to every input, so it goes without."""
    return not torch.compiler.is_dynamo_compiling() and chained_kernel_prefix(tensor.device) is not None


def register_limit(count: int) -> dict[str, int]:
    """Tracers drop Triton's option, so the exporter takes the limit from the kernel's REGISTERS argument."""
    return {"REGISTERS": count} | ({} if torch.compiler.is_compiling() else {"maxnreg": count})


def pipeline_stages(tensor: Tensor) -> int:
    """How many tiles of 32 KiB a kernel may keep in shared memory, beside its other needs."""
    if not tensor.is_cuda:
        return 2
    properties: Any = torch.cuda.get_device_properties(tensor.device)
    return 3 if properties.shared_memory_per_block_optin > 150_000 else 2


@triton.jit
def release_successor(CHAINED: tl.constexpr) -> None:
    """Once every program has called this, the next kernel may start."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_predecessor(CHAINED: tl.constexpr) -> None:
    """Before this, a kernel writes nothing, and reads only what no kernel of the same step writes earlier."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor, CHAINED: tl.constexpr) -> None:
    """One thread asks for that many bytes, a multiple of 16, to be brought into the L2 cache."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0",
            "=r,l,r",
            [start, tl.full([], size, tl.int32)],
            tl.int32,
            False,
            1,
        )


@triton.jit
def settle(values: tl.tensor, CHAINED: tl.constexpr) -> tl.tensor:
    """Have float32 `values` computed by now. LLVM would put that off, and hold their inputs in registers."""
    if CHAINED:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, False, 1)
    return values


@triton.jit
def issue_loads(CHAINED: tl.constexpr) -> None:
    """A branch, never taken. The assembler keeps loads above it and arithmetic below, and spills less."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "{.reg .pred p; mov.u32 $0, %nctaid.x; setp.eq.u32 p, $0, 0; @p trap;}",
            "=r",
            [],
            tl.int32,
            False,
            1,
        )
