"""Measures the quality of a model or an artifact."""
