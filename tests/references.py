"""What our results are compared with, and how."""

import torch


def relative_error(actual, expected):
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm())


def some_tokens(count, vocab_size=512):
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(count)).tolist()


@torch.no_grad()
def transformers_logits(folder, tokens):
    """float32 `[tokens, vocab_size]`."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([tokens])).logits[0]


def logits_in_pieces(backend, tokens, ends):
    """The logits after each piece of `tokens`, where `ends` says how they are cut."""
    return torch.cat([backend.read(tokens[a:b], a).cpu() for a, b in zip([0, *ends], ends, strict=False)])
