"""Recipes, weight formats, the methods that choose their values, and their kernels."""
