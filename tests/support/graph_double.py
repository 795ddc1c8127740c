"""A stand-in for a CUDA Graph on the CPU, with the same traps.

Capturing changes nothing, a replay runs no Python, host values are frozen, tensors are read and
written where they were at capture, and reading a value back is refused. It says nothing about
streams, memory pools or speed.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class NoReadBack(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise RuntimeError(f"{func.__name__} is not permitted while capturing")
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masked = op is aten.index.Tensor and any(t.dtype == torch.bool for t in tensors(args[1]))
        if masked or op.overloadpacket in WAITS:
            raise RuntimeError(f"{op} is not permitted while capturing")
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        inputs = tensors((args, kwargs))
        copies = [tensor.clone() for tensor in inputs]
        result = op(*args, **kwargs)
        self.before += [(t.detach(), c) for t, c in zip(inputs, copies) if not torch.equal(t, c)]
        if op is aten.lift_fresh.default:
            self.calls.append((torch.clone, copies, {}, [result.detach()]))
        elif op.namespace not in ("profiler", "prim") and not op.is_view:
            held = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            self.calls.append((op, *held, [t.detach() for t in tensors(result)]))
        return result


class GraphDouble:
    warming_up = refusing_waits = staticmethod(nullcontext)

    def __init__(self, like):
        self.tape = Tape()
        self.stream = like.stream if like else []
        self.stream.append(self)
        self.has_workspace = True

    def release(self):
        """As on a GPU, this frees a workspace that every graph of the stream uses."""
        for graph in self.stream:
            graph.has_workspace = False

    @contextmanager
    def capturing(self):
        try:
            with torch.random.fork_rng([]), NoReadBack(), self.tape:
                yield
        finally:
            for tensor, copy in reversed(self.tape.before):
                tensor.detach().copy_(copy)

    @torch.no_grad()
    def replay(self):
        assert self.has_workspace, "an illegal memory access was encountered"
        for op, args, kwargs, outputs in self.tape.calls:
            for old, new in zip(outputs, tensors(op(*args, **kwargs))):
                old.copy_(new)
