"""A second torch device that keeps its tensors on the CPU, and is as strict as CUDA.

It refuses operands on two devices, and an index out of range ends it for good. Importing this
registers it for the whole process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE, aten = torch.device("simulated", 0), torch.ops.aten


class DeviceLost(BaseException):
    pass


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        place = values.shape, values.stride(), values.storage_offset()
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, *place, dtype=values.dtype, device=DEVICE
        )
        wrapper.values = values
        return wrapper

    def __repr__(self):
        return f"Simulated({self.values})"

    def __deepcopy__(self, memo):
        copy = Simulated(self.values.clone())
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def numpy(self, force=False):
        return self.values.numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        strangers = [x for x in tensors if not isinstance(x, Simulated) and x.dim() and x.numel()]
        if strangers and op is not aten.copy_.default:
            raise RuntimeError(f"{op} has operands on two devices")
        leaves = kwargs.pop("device", None) == torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(Simulated, lambda x: x.values, (args, kwargs))
        op = aten.convolution.default if op is aten.convolution_overrideable.default else op
        try:
            result = op(*plain_args, **plain_kwargs)
        except IndexError as error:
            raise DeviceLost from error
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        return result if leaves else tree_map_only(torch.Tensor, Simulated, result)


def _allocate(size, stride=None, dtype=None, **_):
    empty = torch.empty(size, dtype=dtype)
    return Simulated(empty if stride is None else torch.empty_strided(size, stride, dtype=dtype))


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _allocate, "PrivateUse1")
_library.impl("empty_strided", _allocate, "PrivateUse1")
