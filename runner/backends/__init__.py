"""Ways to run the decoder. All pass the contract tests in tests/runner/test_backends.py."""
