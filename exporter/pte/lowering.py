"""From the decoder to ExecuTorch's description of a program."""

import warnings
from collections.abc import Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, schema, to_edge
from executorch.exir.passes import MemoryPlanningPass

from torchchat.exporter.pte.methods import STAND_IN, Tracer
from torchchat.exporter.pte.products import NamedData, product_graph
from torchchat.models.decoder import Decoder
from torchchat.models.progress import track
from torchchat.models.text.assets import TextAssets


def lower(decoder: Decoder, sizes: Mapping[str, int | None], text: TextAssets) -> tuple[Any, NamedData]:
    """`sizes` gives each method's number of tokens. The methods share their weights and one cache."""
    tracer = Tracer(decoder)
    facts = {  # ExecuTorch's own runner of language models asks for these.
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": sizes["forward"] is None,
        "get_max_seq_len": decoder.context_length,
        "get_max_context_len": decoder.context_length,
        "get_vocab_size": decoder.config.vocab_size,
        "get_eos_ids": list(text.stop_ids),
    }
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True), emit_mutable_buffer_names=True
    )
    # It warns of its own use of torch, and of a cache that starts unset.
    with warnings.catch_warnings(action="ignore"):
        methods = {name: tracer.trace(size) for name, size in track(list(sizes.items()), "Tracing")}
        edge = to_edge(methods, facts, EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True))
        program = edge.to_executorch(config).executorch_program
    named_data: NamedData = {}
    program.backend_delegate_data = [
        schema.BackendDelegateInlineData(product_graph(matrix, fusion, named_data))
        for matrix, fusion in track(list(tracer.products.items()), "Lowering to XNNPACK")
    ]
    for plan in program.execution_plan:
        _delegate_products(plan)
    return program, named_data


def _delegate_products(plan: Any) -> None:
    """Turns each call of the stand-in into a call of its XNNPACK graph."""
    operators, plan.operators = plan.operators, [each for each in plan.operators if each.name != STAND_IN]
    for instruction in plan.chains[0].instructions:
        if not isinstance(call := instruction.instr_args, schema.KernelCall):
            continue
        if (operator := operators[call.op_index]).name != STAND_IN:
            call.op_index = plan.operators.index(operator)
            continue
        x, residual, index, _, result = call.args[:5]
        tensors = [each for each in (x, residual, result) if isinstance(plan.values[each].val, schema.Tensor)]
        graph = schema.BackendDelegateDataReference(
            schema.DataLocation.INLINE, plan.values[index].val.int_val
        )
        instruction.instr_args = schema.DelegateCall(len(plan.delegates), tensors)
        plan.delegates.append(schema.BackendDelegate("XnnpackBackend", graph, []))
