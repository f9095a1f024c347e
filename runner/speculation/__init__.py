"""Drafts: guesses at the next tokens, which one pass over the weights checks all at once."""
