"""What an artifact says about itself. A stored format: see docs/artifact.md before changing it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from torchchat.models.description import Description
from torchchat.models.records import read_record

FORMAT_VERSION = 1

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

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.sequences}x{self.tokens or 'any'}"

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
