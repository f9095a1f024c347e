"""Tuned products with each weight format."""
