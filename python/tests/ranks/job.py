"""One rank of a job. It runs the scenarios of some modules, each in a group of its own.

usage: job.py MODULE[.SCENARIO]...
"""

import faulthandler
import importlib
import os
import sys
import traceback

import gpumem.torch
import torch

if "GPUMEM_TEST_STANDIN" in os.environ:
    import stand_in  # noqa: F401


def scenarios(names):
    for name in names:
        module, _, only = name.partition(".")
        for function in vars(importlib.import_module(module)).values():
            if hasattr(function, "settings") and only in ("", function.__name__):
                yield f"{module}.{function.__name__}", function


def run(scenario):
    group = gpumem.torch.join(timeout=30, **scenario.settings)
    torch.manual_seed(1)
    try:
        if scenario(group) != "leave open":
            group.close()
    except BaseException as error:
        traceback.print_exc()
        if group._handle:
            group.fail(error)
        return False
    return True


def main(names):
    faulthandler.enable()
    passed = True
    for name, scenario in scenarios(names):
        faulthandler.dump_traceback_later(45, exit=True)
        if run(scenario):
            os.write(1, f"rank {os.environ['RANK']} passed {name}\n".encode())
        else:
            passed = False
    if not passed:
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
