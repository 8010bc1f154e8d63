"""Answer each line of JSON in a turn on the GPU. usage: model.py SOCKET NAME FACTOR"""

import json
import sys

import gpumem.torch
import torch

WIDTH = 4096


def load(factor: int) -> list[torch.Tensor]:
    """Four layers of 64 MiB, which together multiply by factor, so that an answer is easy to check."""
    weights = gpumem.torch.Pool("weights")
    with weights:
        layers = [(torch.eye(WIDTH) * scale).cuda() for scale in (0.5, 4, factor, 0.5)]
    weights.set_unchanged()  # Only its first sleep then copies it out.
    return layers


def infer(layers: list[torch.Tensor], numbers: list[float]) -> list[float]:
    x = torch.tensor(numbers + [0] * (WIDTH - len(numbers)), dtype=torch.float32).cuda()
    for layer in layers:
        x = layer @ x
    return list(x[: len(numbers)].tolist())


def main(socket: str, name: str, factor: str) -> None:
    # turn_size covers the peak, with cuBLAS's workspace. Without it, two workers could each get half of what they need.
    gpumem.torch.install(budget=socket, name=name, turn_size="384MiB")
    with gpumem.torch.turn():
        layers = load(int(factor))
    print("{}", flush=True)  # ready
    for line in sys.stdin:
        try:
            with gpumem.torch.turn(timeout=30):
                answer = json.dumps({"output": infer(layers, json.loads(line))}, allow_nan=False)
        except (TimeoutError, torch.OutOfMemoryError, ValueError) as failure:
            answer = json.dumps({"error": str(failure)})
        print(answer, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
