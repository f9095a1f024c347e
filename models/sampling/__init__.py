"""From logits to a token. The noise is a function of seed, sample, position and token id alone."""
