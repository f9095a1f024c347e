"""Runs torchchat from a checkout, where this file stands in for the installed package."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]

if __name__ == "__main__":
    from torchchat.runner.cli.main import main

    raise SystemExit(main())
