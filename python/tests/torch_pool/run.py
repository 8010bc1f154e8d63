"""Runs one scenario on the GPU, in a process of its own since the allocator is installed first.

usage: run.py MODULE.SCENARIO gpumem|native
"""

import faulthandler
import importlib
import os
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which PyTorch wants for repeatable results

import gpumem.torch
import torch
from kit import digest


def main(name, allocator):
    faulthandler.enable()
    faulthandler.dump_traceback_later(150, exit=True)
    module, function = name.split(".")
    scenario = getattr(importlib.import_module(module), function)
    if allocator == "gpumem" and scenario.settings is not None:
        gpumem.torch.install(**scenario.settings)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # It would hide a block's stale contents.
    torch.manual_seed(1)
    results = scenario()
    if scenario.settings is not None:
        assert torch.cuda.get_allocator_backend() == allocator
        torch.cuda.synchronize()
    for label, tensors in (results or {}).items():
        print("result", label, digest(tensors))


if __name__ == "__main__":
    main(*sys.argv[1:])
