"""Tuned products with each weight format. The module of each device gives its `KERNELS`."""
