"""Seeded damage to what our parsers read. Each must accept its input or raise a `TorchchatError`."""

import contextlib
import copy
import json
import random
import struct
import zlib
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from tests.tiny_models import FAMILIES, save_tiny_model
from torchchat.models.artifact.container import open_artifact
from torchchat.models.artifact.library import CLOSING_MARK, front_matter
from torchchat.models.artifact.manifest import Manifest, Program, Target
from torchchat.models.artifact.payload import pack_payload
from torchchat.models.errors import TorchchatError
from torchchat.models.records import read_record
from torchchat.models.rope import rotation_tables
from torchchat.models.sources.families import canonical_tensors
from torchchat.models.sources.hub_config import translate_config
from torchchat.models.sources.source import open_model
from torchchat.quantize.plan import describe, make_plan
from torchchat.quantize.recipe import Recipe, parse_recipe
from torchchat.runner.cli.verbs import inspect

VALUES = [
    *(None, True, False, 0, 1, -1, 2, 7, 2**31, 10**400, 0.5, 1e-320, 1e300, float("nan"), float("inf")),
    *("", "x", "\ud800", "yarn", "longrope", "gemma3", "phi3", "sliding_attention", "cuda", "*"),
    *([], [None], [[]], [0, 1], {}, {"": {}}),
]
ELF = struct.pack("<6s34xQ10xHH2x", b"\x7fELF\x02\x01", 64, 64, 1).ljust(128, b"\0")
HEADER_START, PAYLOAD_START = 16384, 16384 + 40


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutants(document, count):
    """Copies with up to three entries dropped, replaced, or moved to another key."""
    generator = random.Random(0)
    for _ in range(count):
        mutant = json.loads(json.dumps(document))
        for _ in range(generator.randint(1, 3)):
            places = [
                (holder, key)
                for holder in containers(mutant)
                for key in (holder if isinstance(holder, dict) else [generator.randrange(len(holder))])
            ]
            if not places:
                break
            (holder, key), (other, other_key) = generator.choices(places, k=2)
            if generator.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(generator.choice([*VALUES, other[other_key]]))
        yield mutant


def damaged(data, count, start=0, stop=None):
    """Copies with up to three bytes changed between `start` and `stop`."""
    generator = random.Random(0)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            mutant[generator.randrange(start, stop or len(data))] = generator.choice(b'\0\1\x7f\xff"{[,9')
        yield bytes(mutant)


def assert_only_clean_errors(parse, inputs):
    outcomes = []
    for item in inputs:
        outcomes.append(False)
        with contextlib.suppress(TorchchatError):
            parse(item)
            outcomes[-1] = True
    assert set(outcomes) == {False, True}, "the damage should be neither always fatal nor always harmless"


def test_recipes(tmp_path):
    recipe = {
        "precision": {"dtype": "bf16"},
        "executor": {"accelerator": "cuda:0"},
        "linear:int4": {"groupsize": 32, "node_type": "!output", "inner_k_tiles": 8},
        "linear:int8": {"groupsize": 0, "bitwidth": 8, "node_type": "output"},
        "embedding": {"bitwidth": 4, "groupsize": 32, "packed": "True"},
    }

    def parse(data):
        (tmp_path / "recipe.json").write_bytes(data)
        parsed = parse_recipe(tmp_path / "recipe.json")
        assert parse_recipe(parsed.to_json()) == parsed

    texts = [json.dumps(mutant).encode() for mutant in mutants(recipe, 500)]
    assert_only_clean_errors(parse, [*texts, *damaged(json.dumps(recipe).encode(), 500)])


@pytest.mark.parametrize("family", FAMILIES)
def test_configs(family):
    sizes = {"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
    settings = sizes | copy.deepcopy(FAMILIES[family])
    config = AutoConfig.for_model(family, **({"text_config": settings} if family == "gemma3" else settings))

    def parse(document):
        config = translate_config(document)
        assert read_record(type(config), json.loads(json.dumps(config.to_json()))) == config
        assert canonical_tensors(config, ())
        assert rotation_tables(config, 4).isfinite().all()

    assert_only_clean_errors(parse, mutants(json.loads(config.to_json_string()), 400))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    source = open_model(str(save_tiny_model("qwen2", tmp_path_factory.mktemp("model"))), random_weights=True)
    recipe = Recipe("float32", "cpu")
    model = describe(make_plan(source.config, recipe, torch.device("cpu"), None), source, recipe)
    programs = (Program("stock", 1, ("tokens", "input_pos"), ("logits",)),)
    target = Target("2.13.0", "cpu", "x86_64", "avx2")
    return Manifest(model, source.text.describe(), target, programs, None), source.text


def container(manifest, text):
    return (
        front_matter(ELF, pack_payload(manifest, text, {"programs/a.so": ELF}), len(CLOSING_MARK))
        + CLOSING_MARK
    )


@pytest.fixture
def read(tmp_path):
    """Opens a container, and uses what it says as `inspect` does."""

    def run(data):
        (tmp_path / "model.so").write_bytes(data)
        for as_json in False, True:
            inspect.run(SimpleNamespace(file=tmp_path / "model.so", json=as_json))

    return run


def test_a_container_gives_back_what_it_was_given(parts, tmp_path):
    (tmp_path / "model.so").write_bytes(container(*parts))
    artifact = open_artifact(tmp_path / "model.so")
    artifact.file.close()
    assert (artifact.manifest, artifact.text) == parts


def test_container_headers_and_lengths(parts, read):
    data = container(*parts)
    cuts = [data[:end] for end in [*range(0, 130, 7), *range(HEADER_START - 1, PAYLOAD_START + 2), -1]]
    assert_only_clean_errors(
        read, [*cuts, *damaged(data, 200, 0, 64), *damaged(data, 200, HEADER_START, PAYLOAD_START)]
    )


def test_container_payloads_behind_a_valid_checksum(parts, read):
    data = container(*parts)
    end = PAYLOAD_START + struct.unpack_from("<Q", data, HEADER_START + 24)[0]

    def sealed(mutant):
        checksum = struct.pack("<I", zlib.crc32(mutant[PAYLOAD_START:end]))
        return mutant[: PAYLOAD_START - 4] + checksum + mutant[PAYLOAD_START:]

    first_entry = damaged(data, 200, PAYLOAD_START, PAYLOAD_START + 60)
    assert_only_clean_errors(read, map(sealed, [*first_entry, *damaged(data, 1000, end - 250, end)]))


def test_container_manifests(parts, read):
    manifest, text = parts
    documents = [*VALUES, *mutants(manifest.to_json(), 1000)]
    assert_only_clean_errors(
        read, (container(SimpleNamespace(to_json=lambda d=d: d), text) for d in documents)
    )
