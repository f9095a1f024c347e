import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.aliases import find_known_model
from torchchat.models.sources.hub_config import read_config
from torchchat.models.sources.identity import check_model_matches
from torchchat.models.sources.weights import weight_shapes


@pytest.mark.parametrize(
    ("alias", "published"),
    [
        ("llama3", 8_030_261_248),
        ("llama3.1-70b", 70_553_706_496),
        ("llama3.2-1b", 1_235_814_400),
        ("llama3.2-3b", 3_212_749_824),
        ("llama2", 6_738_415_616),
        ("llama2-13b-chat", 13_015_864_320),
        ("llama2-70b-chat", 68_976_648_192),
        ("codellama-34b", 33_743_970_304),
        ("smollm2", 134_515_008),
        ("smollm2-360m", 361_821_120),
        ("smollm2-1.7b", 1_711_376_384),
        ("stories15M", 15_191_712),
    ],
)
def test_built_in_architectures_have_the_published_parameter_counts(alias, published):
    assert sum(map(math.prod, weight_shapes(find_known_model(alias).config).values())) == published


def test_a_name_beside_an_artifact_must_be_its_model(tmp_path):
    llama3 = find_known_model("llama3")
    shortened = replace(llama3.config, context_length=512)
    folder = save_tiny_llama(tmp_path / "tiny")
    tiny = read_config(folder / "config.json")

    check_model_matches("LLAMA3-chat", llama3.name, shortened)
    check_model_matches("llama3", "my-checkpoint", shortened)
    check_model_matches("Owner/Tiny", "owner/tiny", tiny)
    check_model_matches(f"{folder}/", "tiny", tiny)
    check_model_matches(str(folder), "owner/original", tiny)
    for model, name, config in [
        ("llama3-base", llama3.name, shortened),
        ("llama3", "tiny", tiny),
        ("owner/other", "tiny", tiny),
        (str(folder), llama3.name, shortened),
        (str(folder), "another-tune", tiny),
        (str(folder), "tiny", replace(tiny, layers=3)),
    ]:
        with pytest.raises(TorchchatError, match=f"holds {name}, not"):
            check_model_matches(model, name, config)


def test_names_recipes_and_text_import_nothing_heavy():
    code = (
        "import sys, torchchat.models.sources.identity, torchchat.models.text.stream, "
        "torchchat.models.progress, torchchat.quantize.recipe; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    heavy = {"torch", "huggingface_hub", "tokenizers", "sentencepiece", "tiktoken", "jinja2", "rich"}
    assert not heavy & set(loaded.split())
