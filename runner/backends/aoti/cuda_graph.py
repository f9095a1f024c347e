"""Captures a step's kernels in a CUDA graph, with the chained ones overlapping."""

import logging
from collections.abc import Callable
from typing import Any

import torch

# Of a multiprocessor's cache. Past that many rows, products take their operands through shared memory.
_FEW_ROWS, _SHARED_PERCENT_FOR_FEW, _SHARED_PERCENT_FOR_MANY = 8, 28, 58


def capture(
    run: Callable[[], object], device: torch.device, chained_prefix: str | None, rows: int
) -> torch.cuda.CUDAGraph:
    with torch.cuda.device(device):
        run()  # loads the kernels, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                run()
            finally:
                graph.capture_end()
        if chained_prefix:
            _chain(graph.raw_cuda_graph(), chained_prefix.encode(), rows)
        graph.instantiate()
    return graph


def _chain(handle: int, prefix: bytes, rows: int) -> None:
    """Make each edge into a chained kernel programmatic. AOTInductor's launcher cannot ask for that."""
    try:
        from cuda.bindings import driver
    except ImportError:  # torch's own CUDA wheels bring it
        logging.getLogger("torchchat").warning(
            "Decoding is up to a fifth slower without cuda-bindings. Install it."
        )
        return

    def call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
        status, *results = function(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function.__name__} failed: {status!r}")
        return list(results)

    def kernel_name(node: Any) -> bytes | None:
        if call(driver.cuGraphNodeGetType, node)[0] != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
            return None
        return bytes(call(driver.cuFuncGetName, call(driver.cuGraphKernelNodeGetParams, node)[0].func)[0])

    # CUDA 12 keeps the calls that know about edge data under a suffix.
    suffix = "_v2" if hasattr(driver, "cuGraphGetEdges_v2") else ""
    get_edges, add, remove = (
        getattr(driver, f"cuGraph{name}{suffix}")
        for name in ("GetEdges", "AddDependencies", "RemoveDependencies")
    )
    graph = driver.CUgraph(handle)
    programmatic = driver.CUgraphEdgeData()
    programmatic.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    programmatic.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    # Kernels overlap on a multiprocessor only if they agree on how much of its cache is shared memory.
    carve_out = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    share = driver.CUkernelNodeAttrValue()
    share.sharedMemCarveout = _SHARED_PERCENT_FOR_FEW if rows <= _FEW_ROWS else _SHARED_PERCENT_FOR_MANY
    sources, targets, *_ = call(get_edges, graph, call(get_edges, graph, 0)[-1])
    for source, target in zip(sources, targets, strict=True):
        if kernel_name(source) is not None and (kernel_name(target) or b"").startswith(prefix):
            call(remove, graph, [source], [target], [driver.CUgraphEdgeData()], 1)
            call(add, graph, [source], [target], [programmatic], 1)
            call(driver.cuGraphKernelNodeSetAttribute, target, carve_out, share)
