"""Watches the operators that torch runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operators(TorchDispatchMode):
    """Counts the calls, and keeps the size of the largest new tensor and of each transfer."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest, self.transfers = 0, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls += 1
        inputs = _tensors((args, kwargs))
        storages = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result):
            if id(tensor.untyped_storage()) not in storages:
                self.largest = max(self.largest, tensor.numel())
            if inputs and tensor.device != inputs[0].device:
                self.transfers.append(tensor.numel())
        return result


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and not x.is_nested]
