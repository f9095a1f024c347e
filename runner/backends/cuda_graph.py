"""Decoding on a GPU: a whole step, sampling included, is one CUDA graph that feeds itself."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.models.sampling.state import SamplerState
from torchchat.runner.backends.drawing import Read

Step = Callable[[Tensor, Tensor], Tensor]  # tokens and positions, int32 [1, 1], to logits
Sample = Callable[[Tensor, SamplerState], object]

_SHARED_MEMORY_PERCENT = 28


class GraphDrawer:
    lookahead = 2  # the GPU has work queued while the host handles a token

    def __init__(
        self,
        description: Description,
        device: torch.device,
        step: Step,
        sample: Sample,
        chained_prefix: str | None,
    ) -> None:
        self._device = device
        self._context_length = description.context_length
        self._state = SamplerState.empty(description.config.vocab_size, description.context_length, device)
        self._pending: deque[tuple[int, torch.cuda.Event]] = deque()
        self._copy_stream = torch.cuda.Stream(device)  # reading a token must not hold up the next step

        def run() -> None:
            sample(step(self._state.tokens, self._state.positions), self._state)

        self._state.reset([0], Sampling(), (0, 0))
        self._graph = capture(run, device, chained_prefix)
        self._sample = sample

    def begin(self, read: Read, prompt: Sequence[int], sampling: Sampling, key: tuple[int, int]) -> None:
        self._pending.clear()
        with torch.cuda.device(self._device):
            logits = read(prompt, 0)
            self._state.reset(prompt, sampling, key)
            self._sample(logits, self._state)
        self._position = len(prompt) - 1
        self._mark_draw()

    def advance(self, read: Read) -> None:
        if self._position + 1 >= self._context_length:
            raise TorchchatError(f"The context of {self._context_length} tokens is full.")
        self._position += 1
        self._graph.replay()
        self._mark_draw()

    @torch.inference_mode()
    def take(self) -> int:
        position, drawn = self._pending.popleft()
        drawn.synchronize()
        with torch.cuda.stream(self._copy_stream):
            return int(self._state.drawn[0, position])

    def _mark_draw(self) -> None:
        self._pending.append((self._position, torch.cuda.current_stream(self._device).record_event()))


def capture(
    run: Callable[[], object], device: torch.device, chained_prefix: str | None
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
            _chain(graph.raw_cuda_graph(), chained_prefix.encode())
        graph.instantiate()
    return graph


def _chain(handle: int, prefix: bytes) -> None:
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
    share.sharedMemCarveout = _SHARED_MEMORY_PERCENT
    sources, targets, *_ = call(get_edges, graph, call(get_edges, graph, 0)[-1])
    for source, target in zip(sources, targets, strict=True):
        if kernel_name(source) is not None and (kernel_name(target) or b"").startswith(prefix):
            call(remove, graph, [source], [target], [driver.CUgraphEdgeData()], 1)
            call(add, graph, [source], [target], [programmatic], 1)
            call(driver.cuGraphKernelNodeSetAttribute, target, carve_out, share)
