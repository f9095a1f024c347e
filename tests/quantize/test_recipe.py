import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchchat.models.errors import TorchchatError
from torchchat.quantize.recipe import (
    Recipe,
    Scheme,
    canonical_device,
    canonical_dtype,
    parse_recipe,
    resolve_settings,
)

INT8_ROWS = Scheme(8, 0, symmetric=True)
INT4_32 = Scheme(4, 32, symmetric=False)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHCHAT_PRECISION", raising=False)
    monkeypatch.delenv("TORCHCHAT_DEVICE", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "layer", "head", "embedding"),
    [
        ("{}", None, None, None),
        ('{"linear:int8": {}}', INT8_ROWS, INT8_ROWS, None),
        ('{"linear:int8": {"groupsize": null, "node_type": "!output"}}', INT8_ROWS, None, None),
        (
            '{"linear:int8": {"bitwidth": 4, "groupsize": 8, "node_type": "output"}}',
            None,
            Scheme(4, 8, True),
            None,
        ),
        ('{"linear:a8w8": {"node_type": "!output"}}', Scheme(8, 0, True, True), None, None),
        ('{"linear:a8w4dq": {"node_type": "output"}}', None, Scheme(4, 256, True, True), None),
        ('{"linear:int4": {}}', Scheme(4, None, False), Scheme(4, None, False), None),
        (
            '{"linear:int4": {"groupsize": 32, "padding_allowed": true, "inner_k_tiles": 8}}',
            INT4_32,
            INT4_32,
            None,
        ),
        (
            '{"embedding": {"bitwidth": 4, "groupsize": 32, "packed": "True"}}',
            None,
            None,
            Scheme(4, 32, True),
        ),
        (
            '{"linear:int4": {"groupsize": 32, "node_type": "!output"},'
            ' "linear:int8": {"node_type": "output"}}',
            INT4_32,
            INT8_ROWS,
            None,
        ),
    ],
)
def test_schemes_reach_their_roles_and_survive_json(text, layer, head, embedding):
    recipe = parse_recipe(text)
    assert [recipe.scheme_for(role) for role in ("layer", "head", "embedding")] == [layer, head, embedding]
    assert parse_recipe(json.dumps(recipe.to_json())) == recipe == parse_recipe(json.loads(text))


@pytest.mark.parametrize(
    ("spec", "method"),
    [
        ("int8", "nearest"),
        ("int4", "search"),
        ("int4-best", "gptq"),
        ('{"linear:fp8": {}}', "nearest"),
        ('{"linear:int8": {"groupsize": 32}}', "search"),
        ('{"linear:int4": {"method": "nearest"}, "rules": [{"match": "*.out"}]}', "nearest"),
        ('{"linear:hqq": {"groupsize": 32}, "rules": [{"match": "*", "linear:fp8": {}}]}', "search"),
        ('{"linear:int4-gptq": {"blocksize": 128}, "calibration": {"file": "a.txt", "seed": 0}}', "gptq"),
    ],
)
def test_a_method_and_its_sections_survive_json(spec, method):
    recipe = parse_recipe(spec)
    again = parse_recipe(json.dumps(recipe.to_json()))
    assert again == recipe and again.layer.method == recipe.layer.method == method


def test_torchchats_gptq_options_set_the_calibration():
    options = {"calibration_limit": 10, "calibration_seq_length": 100, "percdamp": 0.01}
    assert parse_recipe({"linear:int4-gptq": options}).to_json() == {
        "linear:int4": {"method": "gptq"},
        "calibration": {"samples": 10, "length": 100, "damping": 0.01},
    }


def test_shipped_recipes_load_by_name():
    assert (
        parse_recipe("cuda-32")
        == parse_recipe("cuda-32.json")
        == Recipe("bfloat16", "cuda", INT4_32, INT4_32)
    )
    assert parse_recipe("cuda").layer == Scheme(4, 256, False)
    a8w4dq = Scheme(4, 256, True, True)
    assert parse_recipe("mobile.json") == Recipe(layer=a8w4dq, head=a8w4dq, embedding=Scheme(4, 32, True))
    assert parse_recipe("desktop") == Recipe("bfloat16", "fast")
    assert parse_recipe("torchchat/quant_config/mobile.json") == parse_recipe("mobile")
    assert parse_recipe(None) == Recipe()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_in_any_encoding_beats_the_shipped_recipe_of_its_name(tmp_path, encoding):
    (tmp_path / "cuda.json").write_bytes('{\r\n"linear:int8": {}\r\n}\r\n'.encode(encoding))
    assert (
        parse_recipe("cuda.json")
        == parse_recipe(tmp_path / "cuda.json")
        == Recipe(layer=INT8_ROWS, head=INT8_ROWS)
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{linear:int4:{groupsize:32}}", r"arrived as `\{linear:int4:\{groupsize:32\}\}`.*--quantize '\{\""),
        ("absent.json", "absent.json is missing"),
        (".", "Cannot read"),
        ("", "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"linear:a8w8": {}, "linear:a8w4dq": {}}', "a8w8 and linear:a8w4dq cover the same layers"),
        ('{"linear:int44": {}}', 'Did you mean "linear:int4"'),
        ('{"linear:int4": {"group_size": 32}}', 'Did you mean "groupsize"'),
        ('{"linear:int4": {"groupsize": 48}}', "32, 64, 128, 256, not 48"),
        ('{"linear:int4": {"method": "awq"}}', '"nearest", "search", "gptq", not "awq"'),
        ('{"linear:fp8": {"groupsize": 32}}', "Unknown linear:fp8 option"),
        ('{"linear:hqq": {}, "linear:int4-gptq": {}}', "by another name"),
        ('{"linear:int4-gptq": {"calibration_tasks": ["wikitext"]}}', "calibration_tasks.*not supported"),
        ('{"linear:int4-gptq": {"calibration_limit": 0}}', "calibration_limit must be"),
        ('{"linear:int4-gptq": {"percdamp": 1}, "calibration": {"damping": 1}}', "Keep one"),
        ('{"linear:int4-gptq": {}, "calibration": {"damping": NaN}}', "damping must be"),
        ('{"linear:int4": {}, "calibration": {"seed": 1}}', "serves a scheme"),
        ('{"linear:int8": {}, "budget": {"bits": 5}}', "widens some 4-bit"),
        ('{"linear:int4": {}, "budget": {"bits": 5, "megabytes": 9}}', "either"),
        ('{"rules": {"match": "*"}}', "takes a list"),
        ('{"rules": [{"linear:int8": {}}]}', 'needs a name as its "match"'),
        ('{"rules": [{"match": "*", "linear:int8": {}, "linear:int4": {}}]}', "2 schemes"),
        ('{"linear:int4": 32}', "takes an object"),
        ('{"linear:int8": {"groupsize": true}}', "whole number"),
        ('{"linear:int8": {"groupsize": -1}}', "whole number"),
        ('{"linear:int8": {"node_type": "head"}}', "node_type must be"),
        ('{"embedding": {"bitwidth": 2}}', "8, 4, not 2"),
        ('{"linear:int8": {}, "linear:int4": {"node_type": "output"}}', "same layers"),
        ('{"linear:int8": {}, "linear:int8": {}}', "twice"),
        ('{"precision": {}}', "needs a name"),
        ('{"precision": {"dtype": "int8"}}', "Unknown dtype"),
        ('{"executor": {"accelerator": "mps"}}', "mps.* not supported"),
        pytest.param("[" * 20000, "nested too deeply|not valid JSON", id="deep"),
        pytest.param("{" + " " * 70000 + "}", "larger", id="large"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(spec, message):
    with pytest.raises(TorchchatError, match=message):
        parse_recipe(spec)


_KEYS = st.sampled_from(
    ["precision", "executor", "linear:int8", "linear:int4", "embedding", "rules", "budget"]
)
_OPTIONS = st.sampled_from(["dtype", "accelerator", "groupsize", "bitwidth", "node_type", "packed"])
_VALUES = st.sampled_from([None, True, 0, 4, 8, 32, 8.0, 10**30, "*", "output", "half", "cpu", "", [], {}])


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(_KEYS, _VALUES | st.dictionaries(_OPTIONS, _VALUES, max_size=2), max_size=2))
def test_any_recipe_round_trips_or_is_refused_cleanly(content):
    recipe = Recipe()
    with contextlib.suppress(TorchchatError):
        recipe = parse_recipe(json.dumps(content))
    assert parse_recipe(recipe.to_json()) == recipe


def test_names_are_made_canonical():
    assert [canonical_dtype(name) for name in ("float", "HALF", "fast16")] == [
        "float32",
        "float16",
        "bfloat16",
    ]
    assert canonical_device("CUDA:1") == "cuda:1"


def test_flag_beats_recipe_beats_environment_beats_default(monkeypatch):
    assert resolve_settings(Recipe(), None, None) == (Recipe("bfloat16", "fast"), [])
    monkeypatch.setenv("TORCHCHAT_PRECISION", "half")
    assert resolve_settings(Recipe(), None, None) == (Recipe("float16", "fast"), [])
    assert resolve_settings(Recipe("float32", "cuda"), None, "cpu") == (
        Recipe("float32", "cpu"),
        [
            "Using float32 from the recipe, not float16 from TORCHCHAT_PRECISION.",
            "Using cpu from --device, not cuda from the recipe.",
        ],
    )
    assert resolve_settings(Recipe("float16"), "fp16", None)[1] == []


def test_a_bad_environment_variable_is_named_and_can_be_overridden(monkeypatch):
    monkeypatch.setenv("TORCHCHAT_DEVICE", "mps")
    with pytest.raises(TorchchatError, match="TORCHCHAT_DEVICE"):
        resolve_settings(Recipe(), None, None)
    assert resolve_settings(Recipe(), None, "cpu")[0].device == "cpu"
