"""The one error type for a user's mistake."""


class TorchchatError(Exception):
    """Says what is wrong and what to do about it. The CLI prints it and exits 2."""
