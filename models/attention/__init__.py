"""Attention over a preallocated cache: the plain twin, and one tuned form for each device."""
