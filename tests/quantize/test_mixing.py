from dataclasses import replace

import torch

from torchchat.models.sources.source import open_model
from torchchat.quantize.plan import make_plan
from torchchat.quantize.recipe import Recipe, Scheme

CPU = torch.device("cpu")


def test_layers_of_equal_formats_share_a_group():
    config = replace(open_model("smollm2", random_weights=True).config, layers=4)
    plan = make_plan(config, Recipe("float32", layer=Scheme(4, 32, False)), CPU, None)
    assert plan.layer_groups == ((0, 1, 2, 3),)
    plan = replace(plan, overrides={f"blocks.{layer}.down": Scheme(8, 0, True) for layer in (0, 3)})
    assert plan.layer_groups == ((0, 3), (1, 2))
    assert [block.down.packing.bits for block in plan.decoder(tuned=False).blocks] == [8, 4, 4, 8]
