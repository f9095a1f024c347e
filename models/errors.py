"""The one error type for a user's mistake."""


class TorchchatError(Exception):
    """Says what is wrong and what to do about it. The CLI prints it and exits 2."""


def how_to_install(extra: str) -> str:
    """By its path, as torchchat is not on PyPI."""
    remedy = f"In torchchat's folder, run: pip install '.[{extra}]'"
    return f"ONNX Runtime needs Python 3.14 or earlier. {remedy}" if extra == "onnx" else remedy
