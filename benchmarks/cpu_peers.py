"""The peers' side of the CPU's benchmarks, which run this file with the Python that has each peer.

    cpu_peers.py JOB JSON_OF_ITS_ARGUMENTS

The peers are timed with no sampling and no text, which favours them.
"""

import ctypes
import json
import random
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

Read = Callable[[list[int], int], None]  # tokens, and the position of the first


def rates(
    read: Read, prompt_tokens: int, new_tokens: int, depths: list[int], repeats: int
) -> dict[str, float]:
    """Median tokens/s of prefill, and of decode at each depth, after one untimed run of each."""
    tokens = random.Random(0).choices(range(1000), k=max(prompt_tokens, max(depths) + new_tokens))

    def rate(calls: list[tuple[list[int], int]]) -> float:
        seconds = []
        for _ in range(1 + repeats):
            started = time.perf_counter()
            for call in calls:
                read(*call)
            seconds.append(time.perf_counter() - started)
        return sum(len(part) for part, _ in calls) / median(seconds[1:])

    results = {"prefill": rate([(tokens[:prompt_tokens], 0)])}
    for depth in depths:
        if depth:
            read(tokens[:depth], 0)
        results[f"decode {depth}"] = rate([([tokens[at]], at) for at in range(depth, depth + new_tokens)])
    return results


def open_gguf(model: str, threads: int, context: int) -> tuple[Any, Any]:
    """With llama.cpp's own defaults: repacked weights, flash attention, a float16 cache."""
    import llama_cpp as llama

    llama.llama_backend_init()
    weights = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = context
    settings.n_threads = settings.n_threads_batch = threads
    return weights, llama.llama_init_from_model(weights, settings)


def llama_cpp(model: str, threads: int, context: int, **experiment: object) -> dict[str, float]:
    import llama_cpp as llama

    _, state = open_gguf(model, threads, context)

    def read(tokens: list[int], start: int) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(state), 0, start, -1)
        ids = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_decode(state, llama.llama_batch_get_one(ids, len(tokens))) == 0
        llama.llama_synchronize(state)

    return rates(read, **experiment)


def llama_cpp_logits(model: str, threads: int, windows: list[list[int]], first: int, target: str) -> int:
    """Saves each window's logits from position `first` to the last but one. Returns the weights' bytes."""
    import llama_cpp as llama
    import numpy as np

    size = len(windows[0])
    weights, state = open_gguf(model, threads, size)
    shape = size - first - 1, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights))
    table = np.lib.format.open_memmap(target, "w+", np.float32, (len(windows), *shape))
    for rows, window in zip(table, windows, strict=True):
        llama.llama_memory_clear(llama.llama_get_memory(state), True)
        ids = (llama.llama_token * size)(*window)
        batch = llama.llama_batch_get_one(ids, size)
        batch.logits = (ctypes.c_int8 * size)(*(position >= first for position in range(size)))
        assert llama.llama_decode(state, batch) == 0
        rows[:] = np.ctypeslib.as_array(llama.llama_get_logits(state), shape)
    return llama.llama_model_size(weights)


def llama_cpp_lookup(
    model: str, threads: int, prompt: list[int], stop_ids: list[int], lengths: list[int]
) -> list[float]:
    """Greedy tokens/s, plain and then with llama-cpp-python's own drafter, for answers of those lengths."""
    import llama_cpp as llama
    import numpy as np
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    weights, state = open_gguf(model, threads, len(prompt) + max(lengths) + 8)
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights))
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=3)  # its kernels take four tokens at once

    def best_after(tokens: list[int], start: int, rows: int) -> list[int]:
        llama.llama_memory_seq_rm(llama.llama_get_memory(state), 0, start, -1)
        ids = (llama.llama_token * len(tokens))(*tokens)
        batch = llama.llama_batch_get_one(ids, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[0] * (len(tokens) - rows), *[1] * rows)
        assert llama.llama_decode(state, batch) == 0
        return np.ctypeslib.as_array(llama.llama_get_logits(state), (rows, vocab_size)).argmax(1).tolist()

    first, results = best_after(prompt, 0, 1), []
    for drafts, length in enumerate(lengths):
        tokens, started = prompt + first, time.perf_counter()
        while len(tokens) < len(prompt) + length and tokens[-1] not in stop_ids:
            draft = lookup(np.array(tokens, np.intc)).tolist() if drafts else []
            best = best_after(tokens[-1:] + draft, len(tokens) - 1, 1 + len(draft))
            for token, guess in zip(best, [*draft, None], strict=True):
                tokens.append(token)
                if token != guess or token in stop_ids:
                    break
        results.append((len(tokens) - len(prompt) - 1) / (time.perf_counter() - started))
    return results


def transformers(model: str, threads: int, dtype: str, **experiment: object) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    torch.set_num_threads(threads)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    cache = DynamicCache()

    @torch.inference_mode()
    def read(tokens: list[int], start: int) -> None:
        nonlocal cache
        if start == 0:
            cache = DynamicCache()
        elif cache.get_seq_length() > start:
            cache.crop(start - cache.get_seq_length())
        network(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)

    return rates(read, **experiment)


def quantize(source: str, target: str, form: str) -> None:
    import llama_cpp as llama

    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{form}")
    assert llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)) == 0


if __name__ == "__main__":
    jobs = {
        job.__name__: job for job in (llama_cpp, llama_cpp_logits, llama_cpp_lookup, transformers, quantize)
    }
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
