import random
from dataclasses import replace

import pytest
import torch

from torchchat.models.errors import TorchchatError
from torchchat.models.parameters import BLOCK_MATRICES
from torchchat.models.sources.source import open_model
from torchchat.quantize.formats.float8 import Float8Matrix
from torchchat.quantize.methods.budget import MOST_COMBINATIONS, Widening, choose_widenings
from torchchat.quantize.plan import describe, make_plan, plan_source
from torchchat.quantize.recipe import parse_recipe

SMOLLM2 = open_model("smollm2", random_weights=True)


def recipe_of(spec):
    return replace(parse_recipe(spec), dtype="bfloat16")


def plan(spec, device="cpu", layers=4):
    return make_plan(replace(SMOLLM2.config, layers=layers), recipe_of(spec), torch.device(device), 1024)


def test_the_last_rule_wins_and_layers_of_equal_formats_share_a_group():
    assert plan("int4").layer_groups == ((0, 1, 2, 3),)
    rules = [
        {"match": "blocks.[013].down", "linear:int8": {}},
        {"match": "blocks.1.*"},
        {"match": "blocks.3.qkv", "linear:int4": {"method": "nearest"}},
    ]
    mixed = plan({"linear:int4": {}, "rules": rules})
    assert mixed.layer_groups == ((0, 3), (1,), (2,))
    blocks = mixed.decoder(tuned=False).blocks
    assert [blocks[layer].down.packing.bits for layer in (0, 2, 3)] == [8, 4, 8]
    assert blocks[1].down.values.dtype == torch.bfloat16
    assert (blocks[0].qkv.method, blocks[3].qkv.method) == ("search", "nearest")


def test_a_rule_that_matches_nothing_is_refused():
    with pytest.raises(TorchchatError, match=r"matches no matrix.*0 to 3.*qkv, out"):
        plan({"rules": [{"match": "*.q_proj"}]})


def test_the_default_int4_takes_no_more_bytes_than_q4_0():
    weights = sum(tensor.numel() for tensor in plan(None, layers=30).decoder(False).blocks.parameters())
    q4_0 = weights * 18 / 32 + 49152 * 576 * 34 / 32  # with its tied matrix in Q8_0
    assert describe(plan("int4", layers=30), SMOLLM2, recipe_of("int4")).weight_bytes <= q4_0


def test_fp8_is_planned_only_for_a_gpu_that_has_it(monkeypatch):
    fp8 = {"linear:fp8": {}}
    decoder = plan(fp8, "cuda").decoder(tuned=False)
    assert isinstance(decoder.blocks[0].qkv, Float8Matrix) and isinstance(decoder.embedding, Float8Matrix)
    with pytest.raises(TorchchatError, match="only on a GPU"):
        plan(fp8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A10")
    with pytest.raises(TorchchatError, match=r"sm_89.*A10"):
        plan_source(SMOLLM2, recipe_of(fp8), torch.device("cuda"), None)


@pytest.mark.parametrize("spare", [0, 25, 300, 2000])
def test_widening_keeps_to_its_bytes_and_to_few_combinations(spare):
    draw = random.Random(0).random
    sizes = dict(zip(BLOCK_MATRICES, (15, 10, 70, 35), strict=True))
    offers = {f"blocks.{n}.{kind}": Widening(draw(), size) for n in range(16) for kind, size in sizes.items()}
    offers |= {"blocks.9.qkv": Widening(50, 15), "head": Widening(100, 200)}
    chosen = choose_widenings(offers, spare)
    assert spare - 70 < sum(offers[name].extra_bytes for name in chosen) <= spare
    assert ("blocks.9.qkv" in chosen, "head" in chosen) == (spare > 0, spare > 215)
    combinations = {tuple(f"blocks.{n}.{kind}" in chosen for kind in sizes) for n in range(16)}
    assert len(combinations) <= MOST_COMBINATIONS


def test_a_budget_below_the_narrowest_weights_is_refused_before_any_is_read():
    recipe = recipe_of({"linear:int4": {}, "budget": {"megabytes": 80}})
    with pytest.raises(TorchchatError, match=r"80 MB, and the weights take 88\.\d+ MB"):
        plan_source(SMOLLM2, recipe, torch.device("cpu"), 1024)
