import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoint_files import TOKENS, assert_logits, backend_of, edit_json, save_gguf
from tests.references import transformers_logits
from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.source import open_model
from torchchat.quantize.plan import plan_source
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.weights import stored_tensors
from torchchat.runner.api import load
from torchchat.runner.cli.main import main

INT4 = "int4 in groups of 32"
CPU = torch.device("cpu")


def formats(backend):
    return {(group.role, group.format) for group in backend.description.stored if group.role != "other"}


def dequantized(path, name):
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def mixed(name):
    """As llama.cpp's Q4_0 is when it is made with an importance matrix."""
    return {"blk.0.ffn_down.weight": "Q4_1", "output.weight": "Q8_0"}.get(name, "Q4_0")


@torch.no_grad()
def transformers_gguf_logits(path):
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return model(torch.tensor([TOKENS])).logits[0]


def test_q4_0_keeps_its_values(tiny_folder, tmp_path):
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf", lambda name: "Q4_0", {"llama.vocab_size": 512})
    backend = backend_of(path)
    assert formats(backend) == {("layer", INT4), ("head", INT4), ("embedding", INT4)}
    assert backend.description.notices == (
        "Kept in int4 with the checkpoint's own values: Q4_0 (16 tensors).",
    )
    assert_logits(backend, transformers_gguf_logits(path))


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_each_devices_packing_holds_q4_0_exactly_with_positive_scales(tmp_path, device_type):
    folder = save_tiny_llama(tmp_path, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][3] = 0  # Its blocks get a scale of zero.
    save_file(tensors, folder / "model.safetensors")
    path = save_gguf(folder, tmp_path / "tiny.gguf", lambda name: "Q4_0")
    source = open_model(str(path))
    plan = plan_source(source, Recipe("float32"), torch.device(device_type), None)
    decoder = plan.decoder(tuned=False)
    decoder.load_state_dict(dict(stored_tensors(decoder, source, CPU)), assign=True)
    assert torch.equal(decoder.embedding.dense(), dequantized(path, "token_embd.weight"))
    assert torch.equal(decoder.blocks[1].down.dense(), dequantized(path, "blk.1.ffn_down.weight"))
    assert (decoder.embedding.scales > 0).all()


def test_a_matrix_of_mixed_types_is_widened_in_every_layer(tiny_folder, tmp_path, capsys):
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf", mixed, {"llama.vocab_size": 512})
    backend = backend_of(path)
    assert formats(backend) == {
        ("layer", INT4),
        ("layer", "float32"),
        ("head", "float32"),
        ("embedding", INT4),
    }
    assert_logits(backend, transformers_gguf_logits(path))
    assert main(["generate", "--gguf-path", str(path), "--max-new-tokens", "1", "--threads", "1"]) == 0
    notices = capsys.readouterr().err
    assert "Widened to bfloat16: Q4_0 (1 tensor), Q4_1 (1 tensor), Q8_0 (1 tensor)." in notices
    assert "linear:int4" in notices


def test_a_recipe_rounds_only_what_it_cannot_keep_and_says_so(tiny_folder, tmp_path):
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf", mixed)
    backend = backend_of(path, quantize={"linear:int4": {}})
    assert torch.equal(backend.decoder.blocks[1].down.dense(), dequantized(path, "blk.1.ffn_down.weight"))
    assert "second time, as --quantize asks: Q4_1 (1 tensor), Q8_0 (1" in backend.description.notices[1]
    backend = backend_of(path, quantize={"linear:int4": {"groupsize": 64}})
    assert ("layer", "int4 in groups of 64") in formats(backend)
    assert "asks: Q4_0 (13 tensors)" in backend.description.notices[1]


def words(fields, bits):
    """Each row of fields as one long number, lowest first, cut into 32-bit words."""
    numbers = (sum(field << bits * i for i, field in enumerate(row)) for row in fields.tolist())
    size = fields.shape[1] * bits // 8
    return torch.tensor(np.stack([np.frombuffer(n.to_bytes(size, "little"), np.int32) for n in numbers]))


def save_packed(base, folder, settings):
    """Packs random codes for each layer's matrices. Also saves the plain weights that they mean."""
    bits, generator = settings["bits"], torch.Generator().manual_seed(0)
    plain, packed = load_file(base / "model.safetensors"), {}
    for name in [name for name in plain if name.endswith("proj.weight")]:
        rows, columns = plain[name].shape
        group_of = torch.arange(columns) // (
            columns if settings["group_size"] < 0 else settings["group_size"]
        )
        if settings.get("desc_act"):
            group_of = group_of[torch.randperm(columns, generator=generator)]
        codes = torch.randint(1 << bits, (columns, rows), generator=generator)
        zeros = torch.randint(1, 1 << bits, (int(group_of.max()) + 1, rows), generator=generator)
        scales = ((torch.rand(zeros.shape, generator=generator) + 1) / (8 << bits)).half()
        plain[name] = ((codes - zeros[group_of]) * scales.float()[group_of]).T.contiguous()
        if settings["quant_method"] == "awq":
            order = torch.arange(rows).view(-1, 4, 2).mT.flatten()  # even outputs, then odd ones
            parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
        else:
            zeros = zeros if "checkpoint_format" in settings else zeros - 1
            parts = {"qweight": words(codes.T, bits).T.contiguous(), "qzeros": words(zeros, bits)}
            parts |= {"g_idx": group_of.int(), "bias": torch.zeros(rows)}
        packed |= {name.replace("weight", part): t for part, t in (parts | {"scales": scales}).items()}
    packed |= {name: tensor for name, tensor in plain.items() if not name.endswith("proj.weight")}
    for kind, tensors in ("packed", packed), ("plain", plain):
        save_file(tensors, shutil.copytree(base, folder / kind) / "model.safetensors", {"format": "pt"})
    edit_json(folder / "packed/config.json", quantization_config=settings)
    return folder / "packed", folder / "plain"


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}


@pytest.mark.parametrize(
    ("settings", "layer_format", "notice"),
    [
        (GPTQ, INT4, "own values: GPTQ (14"),
        (GPTQ | {"group_size": 64, "checkpoint_format": "gptq_v2"}, "int4 in groups of 64", "own values"),
        (GPTQ | {"group_size": -1}, "int4 in groups of 128", "own values"),
        (AWQ, INT4, "own values: AWQ (14"),
        (GPTQ | {"desc_act": True}, "float32", "Widened to float32: GPTQ with act-order (14"),
        (GPTQ | {"group_size": 16}, "float32", "Widened to float32: GPTQ (14"),
        *(
            (GPTQ | {"bits": bits}, "float32", f"Widened to float32: GPTQ in {bits} bits")
            for bits in (2, 3, 8)
        ),
    ],
)
def test_gptq_and_awq(tiny_folder, tmp_path, settings, layer_format, notice):
    packed, plain = save_packed(tiny_folder, tmp_path, settings)
    backend = backend_of(packed)
    assert formats(backend) == {("layer", layer_format), ("head", "float32"), ("embedding", "float32")}
    assert notice in backend.description.notices[0]
    expected = load_file(plain / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    assert torch.equal(backend.decoder.blocks[1].down.dense(), expected)
    assert_logits(backend, transformers_logits(plain, TOKENS))


@pytest.mark.gpu
def test_a_cuda_artifact_of_an_awq_checkpoint(tiny_folder, tmp_path, exported):
    packed, plain = save_packed(tiny_folder, tmp_path, AWQ)
    artifact = exported(packed, device="cuda", dtype="fp32", max_batch_size=1)
    assert_logits(load(artifact).engine.backend, transformers_logits(plain, TOKENS))


def test_other_packings_are_refused_by_name(tiny_folder, tmp_path):
    packed, _ = save_packed(tiny_folder, tmp_path, AWQ)
    for settings, message in [
        (AWQ | {"version": "gemv"}, "format = 'gemv'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format = 'marlin'"),
        (AWQ | {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ, "do not make a 4-bit matrix"),
        (None, "quantization_config"),
    ]:
        edit_json(packed / "config.json", quantization_config=settings)
        with pytest.raises(TorchchatError, match=message):
            open_model(str(packed))


MEASURE = """
import sys, torch
from pathlib import Path
from torchchat.models.sources.source import open_model
from torchchat.quantize.plan import plan_source
from torchchat.quantize.recipe import Recipe, Scheme
from torchchat.quantize.weights import stored_tensors

def kilobytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

for path in sys.argv[1:]:
    source, cpu = open_model(checkpoint_path=Path(path)), torch.device("cpu")
    decoder = plan_source(source, Recipe("float32", layer=Scheme(8, 0, True)), cpu, None).decoder(False)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS:")
    for _ in stored_tensors(decoder, source, cpu):
        pass
    print((kilobytes("VmHWM:") - before) * 1024 / Path(path).stat().st_size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_quantizing_holds_a_small_part_of_the_checkpoint_at_a_time(tmp_path, pytestconfig):
    sizes = {"hidden_size": 384, "intermediate_size": 768, "num_hidden_layers": 24}
    folder = save_tiny_llama(tmp_path, **sizes)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    files = folder / "model.safetensors", folder / "pytorch_model.bin", save_gguf(folder, folder / "a.gguf")
    command = [sys.executable, "-c", MEASURE, *files]
    shares = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split()
    assert len(shares) == 3 and max(map(float, shares)) < 1 / 3
