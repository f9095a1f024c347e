"""How the values of a quantized matrix are chosen."""
