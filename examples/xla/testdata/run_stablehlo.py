"""Run StableHLO text on JAX's CPU back end, and print its result as a flat JSON list.

usage: run_stablehlo.py PROGRAM FOLDER INPUT-NAME...
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend
from safetensors.numpy import load_file

program, folder, *names = sys.argv[1:]
tensors = load_file(f"{folder}/model.safetensors") | load_file(f"{folder}/sample.safetensors")

jax.config.update("jax_platforms", "cpu")
client = backend.get_backend()
options = backend.get_compile_options(num_replicas=1, num_partitions=1)
executable = client.compile_and_load(Path(program).read_text(), client.devices()[:1], options)
(result,) = executable.execute([jax.device_put(tensors[name]) for name in names])
json.dump(np.asarray(result).ravel().tolist(), sys.stdout)
