"""Lowers `call_subroutine`, so that a CPU program holds one layer's code and calls it for each."""

from collections.abc import Mapping
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import ir, lowering
from torch._inductor.codegen.wrapper import (
    EnterSubgraphLine,
    ExitSubgraphLine,
)
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx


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


def lower_subroutines(modules: Mapping[str, nn.Module]) -> None:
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
