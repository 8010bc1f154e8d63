"""The manual's recipe, on a model whose file leaves out the tied output embedding."""

import re
from pathlib import Path

import gpumem
import pytest
import safetensors.torch
import torch
import transformers
from models import DEVICE

TARGET = DEVICE.replace("host", "cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=True, **sizes)
    path = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(path)
    assert "lm_head.weight" not in safetensors.torch.load_file(path / "model.safetensors")
    return path


def follow_the_manual(folder, tensors):
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    recipe = re.search(r"## transformers\n.*?```python\n(.*?)```", manual, re.S)[1]
    variables = {"folder": folder, "tensors": tensors}
    exec(recipe, variables)
    return variables["model"], variables["weights"]


def check(folder, tensors):
    model, weights = follow_the_manual(folder, tensors)
    assert {name: model.get_parameter(name).data_ptr() for name in weights} == {
        name: torch.from_dlpack(tensor).data_ptr() for name, tensor in tensors.items()
    }
    assert model.lm_head.weight.data_ptr() == weights["model.embed_tokens.weight"].data_ptr()
    reference = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(TARGET)
    tokens = torch.arange(24, device=TARGET).reshape(2, 12)
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, reference(tokens).logits)


def test_loaded_weights(folder):
    check(folder, gpumem.load(folder))


def test_attached_weights(folder, owner):
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        owner("publish", name, tensor.view(torch.uint8).numpy().tobytes(), dtype="bfloat16", shape=tensor.shape)
    with gpumem.attach(owner.path) as shared:
        check(folder, shared)
