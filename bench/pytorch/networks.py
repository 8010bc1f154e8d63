"""The models, with random weights. A scale below 1 shrinks them. Each imports only what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

HEAD_WIDTH = 64


@dataclass(frozen=True)
class Setting:
    device: str
    scale: float

    def scaled(self, count: int, least: int = 1) -> int:
        return max(least, int(count * self.scale))

    def make(self, model: Callable[[], Any], dtype: Any) -> Any:
        """Make the weights on the device and in their final type, so that no copy adds to the peak."""
        torch.set_default_dtype(dtype)
        try:
            with torch.device(self.device):
                return model()
        finally:
            torch.set_default_dtype(torch.float32)


def bert_large(at: Setting) -> Any:
    from transformers import BertConfig, BertModel

    heads = at.scaled(16)
    config = BertConfig(
        hidden_size=heads * HEAD_WIDTH,
        intermediate_size=4 * heads * HEAD_WIDTH,
        num_attention_heads=heads,
        num_hidden_layers=at.scaled(24),
    )
    return at.make(lambda: BertModel(config), torch.bfloat16).eval().requires_grad_(False)


def llama_1b(at: Setting) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    groups = at.scaled(8)
    config = LlamaConfig(
        vocab_size=256 * at.scaled(501),
        hidden_size=4 * groups * HEAD_WIDTH,
        intermediate_size=16 * groups * HEAD_WIDTH,
        num_attention_heads=4 * groups,
        num_key_value_heads=groups,
        num_hidden_layers=at.scaled(16),
        tie_word_embeddings=True,
    )
    return at.make(lambda: LlamaForCausalLM(config), torch.bfloat16).eval().requires_grad_(False)


def gpt2(at: Setting) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    heads = at.scaled(12)
    # The backward passes of fused attention are not repeatable, so their results could not be compared.
    config = GPT2Config(
        n_embd=heads * HEAD_WIDTH, n_head=heads, n_layer=at.scaled(12), use_cache=False, attn_implementation="eager"
    )
    return at.make(lambda: GPT2LMHeadModel(config), torch.float32).train()


def resnet50(at: Setting) -> Any:
    import torchvision

    return at.make(torchvision.models.resnet50, torch.float32).train()
