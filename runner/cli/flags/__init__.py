"""Each verb's flags. A flag's name is also its keyword in the Python API. Nothing here imports torch."""
