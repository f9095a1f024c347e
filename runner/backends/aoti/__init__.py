"""Runs what AOTInductor compiled: a .so, alone or inside a .pt2."""
