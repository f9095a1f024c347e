"""llama.cpp's format, which holds the architecture, the tokenizer and the weights in one file."""
