"""What an artifact says about itself. A stored format: see docs/artifact.md before changing it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from torchchat.models.description import Description
from torchchat.models.records import read_record

FORMAT_VERSION = 2  # every file of version 1 is a valid one of version 2

ProgramKind = Literal["stock", "embed", "block", "head", "sample"]


@dataclass(frozen=True)
class Target:
    """What the native code was built for."""

    torch_version: str
    device_type: str
    machine: str
    instruction_set: str  # the CPU's vector instructions (avx2), or the GPU's generation (sm_90)


@dataclass(frozen=True)
class Program:
    kind: ProgramKind
    tokens: int | None  # of each sequence, in one call; None: any number
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sequences: int = 1
    layers: tuple[int, ...] = ()  # those that a block serves, if not all

    @property
    def rows(self) -> int | None:
        return self.tokens and self.sequences * self.tokens

    @property
    def name(self) -> str:
        group = f"-from{self.layers[0]}" if self.layers else ""
        return f"{self.kind}-{self.sequences}x{self.tokens or 'any'}{group}"

    @property
    def file(self) -> str:
        return f"programs/{self.name}.so"


@dataclass(frozen=True)
class Manifest:
    model: Description
    text: dict[str, Any]
    target: Target
    programs: tuple[Program, ...]  # the stock one first
    # CUDA kernels whose names start with this wait for their predecessor themselves, so may start early.
    chained_kernel_prefix: str | None

    @property
    def dynamic_shapes(self) -> bool:
        return self.programs[0].tokens is None

    @property
    def step_sizes(self) -> tuple[int, ...]:
        """The numbers of rows that a decode step can have."""
        blocks = (program for program in self.programs if (program.kind, program.tokens) == ("block", 1))
        return tuple(sorted({1, *(program.sequences for program in blocks)}))

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | asdict(self) | {"model": self.model.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Manifest":
        """Raises `TypeError` or `ValueError` for anything that `to_json` did not write."""
        fields = dict(fields)
        fields.pop("format_version", None)
        manifest = read_record(cls, fields)
        if not manifest.programs or manifest.programs[0].kind != "stock":
            raise ValueError("the first program is not the stock one")
        return manifest
