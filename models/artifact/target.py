"""What this machine builds for, and whether it can run what another one built."""

import json
import platform
import shlex

import torch

from torchchat.models.artifact.container import Artifact
from torchchat.models.artifact.manifest import Target
from torchchat.models.batch_sizes import DEFAULT_BATCH_SIZE
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import cpu_instruction_set, find_device

# Each runs the code of those before it.
_X86_LEVELS = ("default", "avx2", "avx512", "avx512_vnni", "avx512_bf16")


def host_target(device: torch.device) -> Target:
    if device.type == "cuda":
        instruction_set = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    else:
        instruction_set = cpu_instruction_set()
    return Target(str(torch.__version__), device.type, platform.machine(), instruction_set)


def device_for(artifact: Artifact, asked: str | None) -> torch.device:
    """The device on which the artifact will run, once it is certain that its code can."""
    built = artifact.manifest.target

    def refusal(
        cause: str, device_type: str = built.device_type, remedy: str = "Export it again here"
    ) -> TorchchatError:
        return TorchchatError(
            f"{artifact.path} {cause}. {remedy}:\n  {_export_command(artifact, device_type)}"
        )

    name = built.device_type if asked in (None, "fast") else str(asked)
    if (asked_type := name.partition(":")[0]) != built.device_type:
        remedy = f"Use --device {built.device_type}, or export it for {asked_type} where there is one"
        raise refusal(f"was built for {built.device_type}, but {name} was asked for", asked_type, remedy)
    if built.device_type == "cuda" and not torch.cuda.is_available():
        raise refusal(f"was built for a CUDA GPU ({built.instruction_set}), and this machine has none", "cpu")
    device = find_device(name)
    host = host_target(device)
    if _compatibility(built) != _compatibility(host):
        raise refusal(f"was built with torch {built.torch_version}, and this is torch {host.torch_version}")
    if built.machine != host.machine:
        raise refusal(f"was built for an {built.machine} machine, and this one is {host.machine}")
    runnable = [host.instruction_set]
    if host.instruction_set in _X86_LEVELS:
        runnable += _X86_LEVELS[: _X86_LEVELS.index(host.instruction_set)]
    if built.instruction_set not in runnable:
        raise refusal(f"was built for {built.instruction_set}, and {device} here has {host.instruction_set}")
    return device


def _compatibility(target: Target) -> tuple[list[str], str]:
    """The minor release and, for CUDA code, the CUDA major version of the build, as in 2.11.0+cu130."""
    release, _, build = target.torch_version.partition("+")
    return release.split(".")[:2], build[:4] if target.device_type == "cuda" else ""


def _export_command(artifact: Artifact, device_type: str) -> str:
    manifest, model, route = artifact.manifest, artifact.manifest.model, artifact.route
    named = not {"--checkpoint-path", "--gguf-path"} & set(model.file_flags)
    words = ["torchchat", "export", *[model.name] * named]
    words += [word for flag in model.file_flags for word in (flag, "PATH")]
    words += ["--device", device_type, "--dtype", model.dtype]
    if recipe := {key: value for key, value in model.recipe.items() if key not in ("precision", "executor")}:
        words += ["--quantize", json.dumps(recipe)]
    words += ["--max-seq-length", str(model.context_length)]
    words += ["--dynamic-shapes"] * manifest.dynamic_shapes + ["--random-weights"] * model.random_weights
    batch_size = manifest.step_sizes[-1]
    if device_type == model.device_type and batch_size not in (1, DEFAULT_BATCH_SIZE[device_type]):
        words += ["--max-batch-size", str(batch_size)]
    return shlex.join([*words, route.output_flag, f"new{route.suffix}"])
