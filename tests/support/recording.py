"""A recording of operators, which stands in for a CUDA graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the same tensors with no Python, and refuses a read."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "forklab":  # A graph holds the kernels that our own operator launches.
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        by_mask = any(getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1:2]))
        indexes = operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_)
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        # `lift_fresh` is a tensor made from Python values, which a GPU would have to wait for.
        if by_mask if indexes else reads or operator.overloadpacket is torch.ops.aten.lift_fresh:
            raise RuntimeError(f"{operator} waits for the host")
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self, output):
        fresh = {}

        def current(tensor):
            return fresh.get(id(tensor), tensor)

        with torch.autocast("cpu", enabled=False), torch.no_grad():
            for operator, args, kwargs, result in self.calls:
                args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
                fresh |= zip(
                    map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True
                )
        return fresh[id(output)]


def capture(step):
    with Recording() as recording:
        output = step()
    return lambda: recording.replay(output)
