"""Progress bars for long steps."""

import sys
from collections.abc import Iterable, Iterator


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yields `items`, with a bar on stderr when that is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Left alone, rich would send stdout through the bar's console, and so to stderr.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield from progress.track(items, total=total, description=escape(description))
