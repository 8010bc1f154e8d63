"""Times gpumem.attach up to PyTorch tensors. It takes a device, a number of runs, a socket and the file it serves."""

import json
import sys
import time

import gpumem
import torch
from safetensors.torch import load_file

RELEASE_SECONDS = 0.5  # for the tensors of one run to be unmapped before the next


def attach_once(socket: str, device: torch.device) -> tuple[int, dict[str, torch.Tensor]]:
    start = time.perf_counter_ns()
    tensors = {name: torch.from_dlpack(tensor) for name, tensor in gpumem.attach(socket).items()}
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter_ns() - start, tensors


def free_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0


def main() -> None:
    name, runs, socket, path = sys.argv[1:]
    device = torch.device("cpu" if name == "host" else name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1).to(device)  # starts CUDA

    before = free_bytes(device)
    first, tensors = attach_once(socket, device)
    taken = before - free_bytes(device)
    times = []
    for _ in range(int(runs)):
        tensors.clear()
        time.sleep(RELEASE_SECONDS)
        elapsed, tensors = attach_once(socket, device)
        times.append(elapsed)

    wanted = load_file(path, device=str(device))
    if wanted.keys() != tensors.keys() or not all(torch.equal(tensors[name], wanted[name]) for name in wanted):
        sys.exit("the attached tensors differ from the file's")
    print(json.dumps({"first": first, "nanoseconds": times, "taken": taken}))


if __name__ == "__main__":
    main()
