"""A module for each kind of tokenizer, so that a model imports only the library that it needs."""
