"""Print the names, the different bytes and the metadata that a socket offers, or the error. For any release."""

import sys

import gpumem
import numpy as np

try:
    with gpumem.attach(sys.argv[1], **({"model": sys.argv[2]} if sys.argv[2:] else {})) as shared:
        values = np.unique(np.concatenate([np.from_dlpack(tensor) for tensor in shared.values()]))
        print(shared.published(), values.tolist(), shared.metadata)
except gpumem.Error as error:
    print(type(error).__name__, error)
