"""The `inspect` verb. It loads neither torch nor the artifact's code."""

import argparse
import json

from torchchat.models.artifact.container import Artifact, open_artifact
from torchchat.models.artifact.routes import named_artifact
from torchchat.models.machine.resources import format_bytes
from torchchat.runner.cli.summary import format_sizes
from torchchat.runner.cli.table import format_table


def run(args: argparse.Namespace) -> int:
    route, path = named_artifact(vars(args)) or (None, args.file)
    artifact = open_artifact(path, route)
    artifact.file.close()
    model = artifact.manifest.model
    if args.json:
        facts = {
            "route": artifact.route.suffix,
            "file_bytes": artifact.size,
            "weight_bytes": model.weight_bytes,
            "cache_bytes": model.cache_bytes,
        }
        print(json.dumps(artifact.manifest.to_json() | facts, indent=2))
    else:
        print(format_table(_facts(artifact), text_columns=2), format_sizes(model), sep="\n\n")
        for notice in model.notices:
            print(notice)
    return 0


def _facts(artifact: Artifact) -> list[tuple[str, str]]:
    manifest, text = artifact.manifest, artifact.text
    model, config, target = manifest.model, manifest.model.config, manifest.target
    hole = "" if artifact.route.extra else ", of which the empty cache needs no disk space"
    return [
        ("Model", model.name + (" (random weights)" if model.random_weights else "")),
        (
            "Architecture",
            f"{config.layers} layers, width {config.width}, MLP {config.mlp_width}, {config.heads} heads, "
            f"{config.kv_heads} KV heads, vocabulary {config.vocab_size}",
        ),
        ("Dtype", model.dtype),
        ("Recipe", json.dumps(model.recipe)),
        ("Context", f"{model.context_length} tokens"),
        ("Route", artifact.route.suffix),
        ("Shapes", "dynamic" if manifest.dynamic_shapes else "static"),
        ("Batch sizes", ", ".join(map(str, manifest.step_sizes))),
        ("Device", f"{target.device_type} ({target.instruction_set}, {target.machine})"),
        ("Torch", target.torch_version),
        ("Tokenizer", text.kind),
        ("Chat template", "no" if text.chat_template is None else "yes"),
        ("Stop ids", ", ".join(map(str, text.stop_ids)) or "none"),
        ("Programs", ", ".join(program.name for program in manifest.programs)),
        ("File", format_bytes(artifact.size) + hole),
    ]
