"""A recipe's rules, budget and calibration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.quantize.recipes.options import Options
from torchchat.quantize.recipes.reading import shorten
from torchchat.quantize.scheme import LINEAR_OPTIONS, Scheme, parse_scheme

_MAX_RULES = 256
_RULE_EXAMPLE = '{"match": "blocks.*.down", "linear:int8": {}}'
# pytorch/torchchat gave these to linear:int4-gptq.
_CALIBRATION_NAMES = {
    "calibration_limit": "samples",
    "calibration_seq_length": "length",
    "percdamp": "damping",
}
GPTQ_OPTIONS = (*_CALIBRATION_NAMES, "blocksize", "calibration_tasks", "pad_calibration_inputs")


@dataclass(frozen=True)
class Rule:
    match: str  # a shell pattern over names such as blocks.3.qkv
    scheme: Scheme | None  # None: unquantized

    def to_json(self) -> dict[str, Any]:
        stored = {self.scheme.linear_key: self.scheme.linear_options()} if self.scheme else {}
        return {"match": self.match, **stored}


@dataclass(frozen=True)
class Budget:
    """One of the two is given."""

    megabytes: float | None = None  # of all stored weights
    bits: float | None = None  # the mean, with scales and zeros, in the matrices that it may widen


@dataclass(frozen=True)
class Calibration:
    """None stands for the default."""

    file: str | None = None
    samples: int | None = None
    length: int | None = None  # tokens in each sample
    seed: int | None = None
    damping: float | None = None


def parse_rules(given: object) -> tuple[Rule, ...]:
    if not isinstance(given, list | tuple) or len(given) > _MAX_RULES:
        raise TorchchatError(f'"rules" takes a list of at most {_MAX_RULES}, as in [{_RULE_EXAMPLE}].')
    return tuple(_parse_rule(Options.checked("rules", rule, ("match", *LINEAR_OPTIONS))) for rule in given)


def _parse_rule(rule: Options) -> Rule:
    match = rule.name("match", "blocks.*.down")
    schemes = [
        parse_scheme(Options.checked(key, options, LINEAR_OPTIONS[key]))
        for key, options in rule.given.items()
        if key != "match"
    ]
    if len(schemes) > 1:
        raise TorchchatError(f"The rule for {shorten(match)} gives {len(schemes)} schemes. Keep one.")
    return Rule(match, schemes[0] if schemes else None)


def parse_budget(given: object) -> Budget:
    options = Options.checked("budget", given, ("megabytes", "bits"))
    budget = Budget(options.number("megabytes", 0, 10**7), options.number("bits", 4, 16))
    if (budget.megabytes is None) == (budget.bits is None):
        raise TorchchatError('"budget" takes either "megabytes" or "bits", as in {"bits": 5}.')
    return budget


def parse_calibration(sections: Mapping[str, Any]) -> Calibration:
    """From its own section, and from the options of linear:int4-gptq."""
    valid = ("file", "samples", "length", "seed", "damping")
    own = Options.checked("calibration", sections.get("calibration", {}), valid)
    gptq = Options("linear:int4-gptq", sections.get("linear:int4-gptq", {}))
    gptq.whole_number("blocksize", 1, 1 << 20)  # a hint, as the result does not depend on it
    if gptq.given.get("calibration_tasks") is not None or gptq.given.get("pad_calibration_inputs"):
        raise TorchchatError(
            f"{gptq.key}: calibration_tasks and pad_calibration_inputs are not supported. Remove them to "
            'calibrate on text that the model writes, or add "calibration": {"file": "text.txt"}.'
        )
    where = {option: (own, option) for option in valid}
    for theirs, ours in _CALIBRATION_NAMES.items():
        if theirs in gptq.given:
            if ours in own.given:
                raise TorchchatError(f"The recipe gives {theirs} and calibration's {ours}. Keep one.")
            where[ours] = gptq, theirs
    return Calibration(
        own.text("file"),
        Options.whole_number(*where["samples"], 1, 4096),
        Options.whole_number(*where["length"], 8, 8192),
        own.whole_number("seed", 0, 2**32 - 1),
        Options.number(*where["damping"], 0.001, 100),
    )
