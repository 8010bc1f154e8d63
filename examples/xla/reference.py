"""Write a small transformer with random weights, and the logits that JAX computes with it.

usage: reference.py FOLDER

FOLDER gets model.safetensors with the weights, and sample.safetensors with the tokens and their logits.
"""

import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

LAYERS, VOCABULARY, LENGTH, WIDTH, HEADS, CHANNELS, HIDDEN = 2, 512, 48, 128, 4, 32, 384

Weights = dict[str, NDArray[np.float32]]


def random_weights(rng: np.random.Generator) -> Weights:
    def matrix(*shape: int, summed: int = WIDTH) -> NDArray[np.float32]:
        return rng.normal(0, 1 / math.sqrt(summed), shape).astype(np.float32)

    def gain() -> NDArray[np.float32]:
        return rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)

    weights = {"embedding": matrix(VOCABULARY, WIDTH), "positions": matrix(LENGTH, WIDTH), "final_norm": gain()}
    for i in range(LAYERS):
        layer = {
            "attention_norm": gain(),
            "query": matrix(WIDTH, HEADS, CHANNELS),
            "key": matrix(WIDTH, HEADS, CHANNELS),
            "value": matrix(WIDTH, HEADS, CHANNELS),
            "output": matrix(HEADS, CHANNELS, WIDTH, summed=HEADS * CHANNELS),
            "feed_forward_norm": gain(),
            "up": matrix(WIDTH, HIDDEN),
            "down": matrix(HIDDEN, WIDTH, summed=HIDDEN),
        }
        weights |= {f"layers.{i}.{name}": weight for name, weight in layer.items()}
    return weights


def rms_norm(x: jax.Array, gain: NDArray[np.float32]) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def transformer(weights: Weights, tokens: NDArray[np.int32]) -> jax.Array:
    x = weights["embedding"][tokens] + weights["positions"]
    for i in range(LAYERS):
        layer = f"layers.{i}."
        normed = rms_norm(x, weights[layer + "attention_norm"])
        query, key, value = (jnp.tensordot(normed, weights[layer + name], 1) for name in ("query", "key", "value"))
        x += jnp.tensordot(jax.nn.dot_product_attention(query, key, value, is_causal=True), weights[layer + "output"])
        normed = rms_norm(x, weights[layer + "feed_forward_norm"])
        x += jax.nn.silu(normed @ weights[layer + "up"]) @ weights[layer + "down"]
    return rms_norm(x, weights["final_norm"]) @ weights["embedding"].T


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    jax.config.update("jax_platforms", "cpu")  # so that the reference shares no fault with the GPU's kernels
    jax.config.update("jax_default_matmul_precision", "highest")
    rng = np.random.default_rng(0)
    weights = random_weights(rng)
    tokens = rng.integers(VOCABULARY, size=LENGTH, dtype=np.int32)
    logits = np.asarray(jax.jit(transformer)(weights, tokens))

    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    save_file({"tokens": tokens, "logits": logits}, folder / "sample.safetensors")


if __name__ == "__main__":
    main()
