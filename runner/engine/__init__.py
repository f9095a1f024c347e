"""The only generation loop. It yields events and prints nothing."""

from torchchat.runner.engine.events import Completion, Constraint, Logprob, Piece, Request
from torchchat.runner.engine.loop import Engine

__all__ = ["Completion", "Constraint", "Engine", "Logprob", "Piece", "Request"]
