"""Products with 2 to 128 tokens: a batch, a draft or a short prompt."""
