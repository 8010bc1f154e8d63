#!/usr/bin/env python3
"""Record the GPU allocations of PyTorch workloads as RMM logs, to try the pool on traces it was not tuned to.

Needs torch, torchvision, transformers and about 60 GiB of GPU memory. Weights are random, so nothing is downloaded.
"""

import argparse
import gzip
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

MAX_HISTORY = 5_000_000
SAVE_SECONDS = 12  # the part of --seconds kept for the last step and for writing the log

# A workload builds its model on the default device and yields after each step. Each imports only what it needs,
# so a missing package fails that workload alone.
Steps = Iterator[None]


def train(model: Any, loss: Callable[[], Any]) -> Steps:
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    while True:
        with torch.autocast("cuda", dtype=torch.bfloat16):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def tokens(vocabulary: int, batch: int, length: int) -> Any:
    import torch

    return torch.randint(3, vocabulary, (batch, length))


def generate(model: Any, prompt: Callable[[], dict[str, Any]], beams: int = 1) -> Steps:
    import torch

    model.to(torch.bfloat16).eval()
    while True:
        length = random.randint(3, 10)
        model.generate(**prompt(), min_new_tokens=length, max_new_tokens=length, num_beams=beams, pad_token_id=0)
        yield


def vit_train() -> Steps:
    """ViT-B/16 training on batches of varying size."""
    import torch
    import torchvision

    model = torchvision.models.vit_b_16()
    return train(model, lambda: model(torch.randn(random.randint(16, 96), 3, 224, 224)).float().square().mean())


def t5_generate() -> Steps:
    """Beam search with an encoder and a decoder the size of T5-large."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0)
    return generate(
        T5ForConditionalGeneration(config),
        lambda: {"input_ids": tokens(config.vocab_size, random.randint(1, 16), random.randint(64, 900))},
        beams=3,
    )


def moe_serve() -> Steps:
    """A small Mixtral, whose routing gives each expert another number of tokens every time."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        hidden_size=1024, intermediate_size=3584, num_hidden_layers=10, num_attention_heads=16, num_key_value_heads=4
    )
    model = MixtralForCausalLM(config)
    model.set_experts_implementation("eager")
    return generate(
        model, lambda: {"input_ids": tokens(config.vocab_size, random.randint(1, 64), random.randint(32, 2000))}
    )


def qwen_finetune() -> Steps:
    """Fine-tuning a Qwen2 with a large vocabulary on sequences of varying length."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    config = Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=12,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    model = Qwen2ForCausalLM(config)

    def loss() -> Any:
        text = tokens(config.vocab_size, random.randint(1, 3), random.randint(50, 900))
        return model(input_ids=text, labels=text, use_cache=False).loss

    return train(model, loss)


def convnext_serve() -> Steps:
    """ConvNeXt-large inference on images of varying resolution."""
    import torch
    import torchvision

    model = torchvision.models.convnext_large().half().eval().requires_grad_(False)
    while True:
        height, width = 32 * random.randint(7, 32), 32 * random.randint(7, 32)
        model(torch.randn(random.randint(4, 32), 3, height, width, dtype=torch.half))
        yield


def deeplab_train() -> Steps:
    """Segmentation training with DeepLabV3 on crops of varying size."""
    import torch
    import torchvision

    model = torchvision.models.segmentation.deeplabv3_resnet50(weights=None, weights_backbone=None)

    def loss() -> Any:
        side = 65 + 64 * random.randint(3, 7)
        return model(torch.randn(random.randint(4, 10), 3, side, side))["out"].float().square().mean()

    return train(model, loss)


# The number of steps gives each log roughly 50,000 to 200,000 events.
WORKLOADS: dict[str, tuple[Callable[[], Steps], int]] = {
    workload.__name__: (workload, steps)
    for workload, steps in [
        (vit_train, 30),
        (t5_generate, 10),
        (moe_serve, 10),
        (qwen_finetune, 25),
        (convnext_serve, 60),
        (deeplab_train, 20),
    ]
}


def write_log(history: Iterable[dict[str, Any]], path: Path) -> str:
    """Write the allocations and frees of a PyTorch memory history, and describe them."""
    rows = ["Thread,Time,Action,Pointer,Size,Stream"]
    sizes: dict[int, int] = {}
    live = peak = 0
    start = None
    for event in history:
        address = event.get("addr", 0)
        if event["action"] == "alloc":
            action, size = "allocate", event["size"]
            sizes[address] = size
            live += size
        elif event["action"] == "free_requested" and address in sizes:
            action, size = "free", sizes.pop(address)
            live -= size
        else:
            continue
        peak = max(peak, live)
        if start is None:
            start = event["time_us"]
        seconds, micros = divmod(max(event["time_us"] - start, 0), 1_000_000)
        clock = time.strftime("%H:%M:%S", time.gmtime(seconds))
        rows.append(f"1,{clock}.{micros:06},{action},{address:#x},{size},{event['stream']:#x}")
    if start is None:
        raise RuntimeError("PyTorch recorded no allocation")
    partial = path.with_suffix(".partial")
    partial.write_bytes(gzip.compress("\n".join([*rows, ""]).encode(), compresslevel=6))
    partial.replace(path)
    return f"{len(rows) - 1:,} events, peak live {peak / 2**30:.2f} GiB"


def record(name: str, folder: Path, seed: int, stop_at: float) -> None:
    import torch

    random.seed(f"{name} {seed}")
    torch.manual_seed(seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a kernel for every new sequence length
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(enabled="all", context=None, stacks="python", max_entries=MAX_HISTORY)
    workload, steps = WORKLOADS[name]
    done = 0
    with torch.device("cuda"):
        for _ in islice(workload(), steps):
            done += 1
            if time.time() > stop_at:
                break
    summary = write_log(torch.cuda.memory._snapshot()["device_traces"][0], folder / f"{name}.csv.gz")
    print(f"{name}: {done} of {steps} steps, {summary}", flush=True)


def record_all(names: list[str], folder: Path, seed: int, seconds: float) -> list[str]:
    """Record each workload in a process of its own, all at once, and return the names of those that failed."""
    deadline = time.time() + seconds
    command = [sys.executable, __file__, f"--seed={seed}", f"--stop-at={deadline - SAVE_SECONDS}", str(folder)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2", "TRANSFORMERS_VERBOSITY": "error"}
    children = {name: subprocess.Popen([*command, name], env=environment) for name in names}
    failed = []
    for name, child in children.items():
        try:
            child.wait(max(deadline - time.time(), 0))
        except subprocess.TimeoutExpired:
            print(f"{name}: not finished after {seconds:g} s; raise --seconds", file=sys.stderr)
            child.kill()
        if child.wait() != 0:
            failed.append(name)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write WORKLOAD.csv.gz")
    parser.add_argument("workload", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=45, help="time for everything; slow workloads stop early")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other batch shapes")
    parser.add_argument("--stop-at", type=float, help=argparse.SUPPRESS)  # marks a child process
    args = parser.parse_args()
    if unknown := [name for name in args.workload if name not in WORKLOADS]:
        parser.error(f"no workload named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if args.stop_at is not None:
        record(args.workload[0], args.folder, args.seed, args.stop_at)
        return
    args.folder.mkdir(parents=True, exist_ok=True)
    if failed := record_all(args.workload or list(WORKLOADS), args.folder, args.seed, args.seconds):
        sys.exit(f"not recorded: {', '.join(failed)}")


if __name__ == "__main__":
    main()
