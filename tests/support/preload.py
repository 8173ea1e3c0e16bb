"""The imports of the server from which the tests' processes are forked."""

import contextlib
import gc
import importlib

MODULES = (
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "lightning",
    "pytorch_lightning",
    "rlmetrics.extend",
    "rlmetrics.testing",
    "trl.trainer.grpo_trainer",
)

gc.disable()
for name in MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
gc.freeze()  # a collection would copy every page into each process
gc.enable()
