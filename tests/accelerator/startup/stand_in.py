"""A stand-in accelerator, "sim": real numbers from the CPU, under a GPU's rules on devices.

Importing it registers it for the whole process, and torch.accelerator then reports it. Like CUDA,
it refuses mixed devices, device indices into CPU tensors and CPU generators. With
STAND_IN_FLOAT64=0 it refuses float64 and two operations, like MPS. It has autocast to float16 for
the commonest operations, and graphs. It shows nothing of a real GPU's kernels, memory or speed.
"""

import os
from collections import Counter
from types import SimpleNamespace

import stand_in_graphs
import torch
from stand_in_graphs import Graph
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.__future__.set_overwrite_module_params_on_conversion(True)
torch.sim.get_device_properties = lambda device: SimpleNamespace(total_memory=80 * 2**30)
torch.sim.get_amp_supported_dtype = lambda: [torch.float16]
stand_in_graphs.add_to(torch.sim)

DEVICE = torch.device("sim", 0)
HAS_FLOAT64 = os.environ.get("STAND_IN_FLOAT64") != "0"
COUNT = Counter()
"""Its waits, operations and convolutions so far, and the images convolved in each precision."""
CALLS = None
"""While this is a list, each operation is added to it, with its shapes and Python numbers."""

aten = torch.ops.aten
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
_NOT_ON_MPS = {aten.take.default, aten.mode.default}
_WAITING = {
    aten._linalg_check_errors.default,
    aten._local_scalar_dense.default,
    aten._unique2.default,
    aten.equal.default,
    aten.masked_select.default,
    aten.nonzero.default,
}


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64 and not HAS_FLOAT64:
            raise TypeError("This device has no float64.")
        form = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=DEVICE, **form)
        self.host = host
        return self

    def __repr__(self):
        return f"Sim({self.host})"

    def __format__(self, spec):
        return format(self.host, spec)

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, **options):
        return self.host.new_tensor(data, **options).to(DEVICE)

    def __deepcopy__(self, memo):
        twin = Sim(self.host.clone()).requires_grad_(self.requires_grad)
        twin.__dict__.update({k: v for k, v in vars(self).items() if k != "host"})
        return twin

    def __reduce_ex__(self, protocol):
        raise RuntimeError(
            "A device tensor was pickled, and would open the GPU in another process."
        )

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        to_cpu = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        waits = _obey_the_rules(func, args, kwargs) or (to_cpu and func is aten._to_copy.default)
        if waits and Graph.capturing:
            Graph.capturing.refuse()
        COUNT["waits"] += waits
        COUNT["operations"] += not func.is_view
        if func is aten.convolution.default:
            COUNT["convolutions"] += 1
            COUNT[f"images in {args[0].dtype}"] += len(args[0])
        given = tree_leaves((args, kwargs))
        if CALLS is not None and not func.is_view:
            CALLS.append((func, [getattr(value, "shape", value) for value in given]))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        owners = {id(value.host): value for value in given if isinstance(value, Sim)}
        host_args, host_kwargs = tree_map(_host, (args, kwargs))
        if Graph.capturing:
            result = Graph.capturing.run(func, host_args, host_kwargs)
        else:
            result = func(*host_args, **host_kwargs)
        if to_cpu or (func is aten.copy_.default and not isinstance(args[0], Sim)):
            return result

        def on_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if not (func._schema.is_mutable and id(value) in owners):
                return Sim(value)
            owner = owners[id(value)]
            if owner.shape != value.shape:  # As after squeeze_ or resize_.
                with torch._C._DisableTorchDispatch():
                    owner.data = Sim(value)
            return owner

        return tree_map(on_device, result)


def _host(value):
    return value.host if isinstance(value, Sim) else value


def _on_cpu(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, Sim)


def _obey_the_rules(func, args, kwargs):
    """Raises where CUDA would, and says whether the operation waits for the device."""
    if func in _NOT_ON_MPS and not HAS_FLOAT64:
        raise NotImplementedError(f"{func} is not implemented for this device.")
    if func is aten.copy_.default:
        return _on_cpu(args[0]) != _on_cpu(args[1])
    operands, waits = tree_leaves((args, kwargs)), func in _WAITING
    if func in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if _on_cpu(args[0]) and not all(map(_on_cpu, indices)):
            raise RuntimeError("indices should be on the same device as the indexed tensor (cpu)")
        operands = [args[0], *args[2:3]]
        waits = any(index.dtype == torch.bool or _on_cpu(index) for index in indices)
    writes_to_cpu = func._schema.is_mutable and _on_cpu(args[0])
    if writes_to_cpu or any(_on_cpu(operand) and operand.ndim for operand in operands):
        raise RuntimeError(f"{func}: Expected all tensors to be on the same device")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    return waits


def _empty(size, dtype=None, memory_format=None, **_):
    return Sim(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, dtype=None, **_):
    return Sim(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _copy_from(source, target, non_blocking=False):
    _host(target).copy_(_host(source))
    return target


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")


def _casting(func, dtype):
    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.dtype in (torch.half, torch.float)
        return value.to(dtype) if is_float else value

    def kernel(*args, **kwargs):
        with torch.autocast("sim", torch.float16, enabled=False):
            return func(*tree_map(cast, args), **tree_map(cast, kwargs))

    return kernel


_casts = torch.library.Library("_", "IMPL")
_casts.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _dtype, _operations in {
    torch.float16: [aten.conv2d.default, aten.linear.default, aten.matmul.default],
    torch.float32: [aten.softmax.int, aten.log_softmax.int, aten.layer_norm.default],
}.items():
    for _operation in _operations:
        _kernels.impl(_operation, _casting(_operation, _dtype), "AutocastPrivateUse1")
