"""The calls that one reply may make, as a grammar."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchchat.runner.engine import Constraint, Engine
from torchchat.runner.structured.call_formats import CallFormat
from torchchat.runner.structured.grammar import GrammarError, compile_grammars
from torchchat.runner.structured.schemas import Schema, json_rule


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class Calling:
    form: CallFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool
    answer: Schema | None = None  # what a reply without calls must fit, where it is not free text

    @property
    def text_first(self) -> bool:
        """Whether text may come before the calls."""
        return not self.required and self.answer is None

    def constraint(self, engine: Engine) -> Callable[[], Constraint]:
        grammars = [self._grammar()]
        if self.answer is not None and not self.required:
            # A grammar of its own: the lexer does not back up, and JSON may start as a call does.
            grammars.append(f"start: {json_rule(self.answer)}")
        return compile_grammars(engine, grammars, self.form.shown_specials(engine.tokenizer))

    def _grammar(self) -> str:
        form, quote = self.form, json.dumps
        leads = " | ".join(map(quote, form.leads))
        calls = [f"{quote(tool.name + form.after_name)} arguments_{i}" for i, tool in enumerate(self.tools)]
        more = f"({quote(form.between)} call)*" if self.parallel else ""
        starts = ["marked calls", *["calls"] * form.bare, *["TEXT"] * self.text_first]
        rules = [
            f"start: {' | '.join(starts)}",
            f"marked[lazy]: {'TEXT' * self.text_first} {quote(form.marker)}",
            f"calls: ({leads}) call {more} {quote(form.end)}",
            f"call: {' | '.join(calls)}",
            "ANY: /(?s:.*)/",
            f"TEXT: ANY & ~(({leads}) ANY)" if form.bare else "TEXT: ANY",
            *(f"arguments_{i}: {_arguments(tool)}" for i, tool in enumerate(self.tools)),
        ]
        return "\n".join(rules)


def _arguments(tool: Tool) -> str:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise GrammarError(f'The parameters of {tool.name} must be of type "object". Correct their schema.')
    return json_rule(schema, tool.strict)
