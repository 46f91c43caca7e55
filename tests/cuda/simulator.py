"""An accelerator whose data lies on the CPU. It has two modes, which the variable SIMULATED_DEVICE chooses between.

As `cuda`, the default, it enforces CUDA's rules, records and replays graphs, and rounds to TF32. As `mps`, it enforces
Apple's rules: no float64, and only the kernels that torch has for that device.

It checks logic, and says nothing of a GPU's speed, its kernels or `torch.compile`. It changes torch for the whole
process, so it gets one of its own:

    pytest -p tests.cuda.simulator -m gpu     runs the tests marked `gpu` on it
    python -m tests.cuda.simulator ARGS       runs `muonbench ARGS` on it
"""

import contextlib
import os
import sys
from collections import Counter

import torch
import torch.onnx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.cuda import apple

# C++ sees a dummy backend, as autograd would ask the driver for streams. Python sees `cuda:0` or `mps:0`.
torch.utils.backend_registration._setup_privateuseone_for_python_backend("dummy")
DUMMY = torch.device("dummy", 0)
CPU = torch.device("cpu")
DEVICE = torch.device(os.environ.get("SIMULATED_DEVICE", "cuda"), 0)
IS_APPLE = DEVICE.type == "mps"
aten = torch.ops.aten
COUNTS = Counter()
SYNC_MODE = ["default"]
tape = None  # The operations of the graph that is being captured.


class Generator:
    """As in torch 2.11, a capture that fails leaves its state unusable, until another is swapped in."""

    def __init__(self):
        self.source = torch.Generator()
        self.is_capturing = False

    def manual_seed(self, seed):
        self.source.manual_seed(int(seed))

    def get_state(self, device=None):
        return self.source.get_state()

    def set_state(self, state, device=None):
        self.source.set_state(state)

    def clone_state(self):
        clone = Generator()
        clone.set_state(self.get_state())
        return clone

    def graphsafe_set_state(self, other):
        vars(self).update(vars(other))


GENERATOR = Generator()


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        self = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, strides=real.stride(), storage_offset=real.storage_offset(), dtype=real.dtype, device=DUMMY
        )
        self.real_data = real
        return self

    def __init__(self, real):
        pass

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return run(func, args, kwargs or {})

    def _set_data(self, new):
        torch._C.TensorBase.data.__set__(self, new)
        self.real_data = new.real_data

    device = DEVICE
    is_cuda = not IS_APPLE
    is_mps = IS_APPLE
    data = property(lambda self: self.detach(), _set_data)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")

    def __repr__(self):
        return f"OnCuda({self.real_data!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        twin = OnCuda(self.real_data.clone()).requires_grad_(self.requires_grad)
        if getattr(self, "_is_param", False):
            twin._is_param = True
        return memo.setdefault(id(self), twin)


def walk(value, leaf):
    if isinstance(value, torch.Tensor):
        return leaf(value)
    if type(value) in (list, tuple):
        return type(value)([walk(each, leaf) for each in value])
    return value


def tf32(t):
    return ((t.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) if t.dtype == torch.float32 else t


INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
PRODUCTS = {
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
}
SYNCS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "masked_select",
    "_unique2",
    "unique_dim",
    "_linalg_eigh",
    "_linalg_svd",
    "is_nonzero",
}


def wait(what):
    COUNTS["syncs"] += 1
    if SYNC_MODE == ["error"]:
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    if tape is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")


def kernel(func, args, kwargs, rounds):
    if func in PRODUCTS and args[0].dtype == torch.bfloat16:  # Most CPUs are slow in bf16.
        return walk(func(*walk(args, torch.Tensor.float), **kwargs), torch.Tensor.bfloat16)
    if rounds:
        n = 2 if func is aten.convolution.default else 3
        args = (*map(tf32, args[:n]), *args[n:])
    if func is aten.div.Tensor and isinstance(args[1], int | float) and args[0].dtype == torch.float32:
        return args[0] * (1 / torch.tensor(args[1], dtype=torch.float32))  # As CUDA divides by a number.
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return func(*args, **kwargs)
    if GENERATOR.is_capturing and tape is None:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
    host_state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def run(func, args, kwargs):
    on, off, target = {}, [], kwargs.get("device")

    def unwrap(t):
        if isinstance(t, OnCuda):
            on[id(t.real_data)] = t
            return t.real_data
        off.append(t)
        return t

    plain, named = walk(args, unwrap), {k: walk(v, unwrap) for k, v in kwargs.items()}
    if not on and (target is None or target.type != "dummy"):
        return func(*args, **kwargs)
    COUNTS["ops"] += not func.is_view  # A view launches nothing.
    name, stays = func.overloadpacket.__name__, target is None or target.type == "dummy"
    if name == "_assert_tensor_metadata" and not stays:
        raise RuntimeError(f"Tensor device mismatch! Expected: {target}, Got: {DEVICE}")
    if target is not None and stays:
        named["device"] = CPU
    if named.get("generator") is not None:
        raise RuntimeError(f"Expected a '{DEVICE.type}' device type for generator but found 'cpu'")
    if name in ("_to_copy", "copy_"):
        if (off and name == "_to_copy") or not stays or (off and not (off[0] is args[1] and off[0].ndim == 0)):
            wait("a copy to or from the host")
    elif func in INDEXING:
        if not isinstance(args[0], OnCuda) and any(isinstance(i, OnCuda) and i.ndim for i in args[1]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if len(args) > 2 and args[2].ndim and isinstance(args[2], OnCuda) != isinstance(args[0], OnCuda):
            raise RuntimeError(f"Expected all tensors to be on the same device ({func})")
        if any(i is not None and (i.dtype == torch.bool or not isinstance(i, OnCuda)) for i in args[1]):
            wait("indexing")
    elif on and (any(t.ndim for t in off) or (name.endswith("_") and any(t is args[0] for t in off))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {DEVICE} and cpu ({func})")
    if name in SYNCS:
        wait(name)
    conv = name in ("convolution", "convolution_backward")
    rounds = conv and not IS_APPLE and torch.backends.cudnn.conv.fp32_precision == "tf32"
    if conv:
        COUNTS[f"conv {'tf32' if rounds and plain[0].dtype == torch.float32 else plain[0].dtype}"] += len(plain[0])
        COUNTS[f"conv, tuned={torch.backends.cudnn.benchmark}"] += 1
    if IS_APPLE:
        apple.check_kernel(func, plain)
    result = kernel(func, plain, named, rounds)
    if IS_APPLE:
        walk(result, apple.check_dtype)
    if tape is not None and not func.is_view:
        tape.append((func, plain, named, rounds, result))
    if not stays or (name == "copy_" and not isinstance(args[0], OnCuda)):
        return result
    if torch.Tag.inplace_view in func.tags and name != "detach_":
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            torch._C.TensorBase.data.__set__(args[0], OnCuda(result))
    writes = func._schema.is_mutable
    return walk(result, lambda t: on[id(t)] if writes and id(t) in on else OnCuda(t))


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return run(func, args, kwargs or {})


class Disguise(torch.overrides.TorchFunctionMode):
    """Turns the simulated device into the dummy device, and does what autocast does to convs and products."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}

        def disguised(value):
            return DUMMY if isinstance(value, str | torch.device) and str(value).startswith(DEVICE.type) else value

        if name == "pin_memory":
            return args[0]
        if name == "cuda" and not IS_APPLE:
            return args[0].to(DUMMY)
        if name in ("to", "_parse_to"):
            args = tuple(map(disguised, args))
        if "device" in kwargs:
            kwargs = kwargs | {"device": disguised(kwargs["device"])}
        if name in ("conv2d", "linear", "matmul", "__matmul__") and torch.is_autocast_enabled(DEVICE.type):
            args = [a.bfloat16() if isinstance(a, OnCuda) and a.dtype == torch.float32 else a for a in args]
        return func(*args, **kwargs)


class Graph:
    def replay(self):
        COUNTS["replays"] += 1
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, rounds, old in self.tape:
                new = kernel(func, args, kwargs, rounds)
                for a, b in zip(*((r if isinstance(r, list | tuple) else [r]) for r in (old, new)), strict=True):
                    if isinstance(a, torch.Tensor) and a is not b:
                        a.copy_(b)


@contextlib.contextmanager
def capturing(graph, pool=None, **_):
    global tape
    tape = graph.tape = []
    GENERATOR.is_capturing = True
    try:
        yield
    finally:
        tape = None
    GENERATOR.is_capturing = False
    COUNTS[f"graph, tuned={torch.backends.cudnn.benchmark}"] += 1
    COUNTS[f"graph in pool {id(pool or graph)}"] += 1


class Stream:
    def __init__(self, *a, **k):
        pass

    def wait_stream(self, other):
        pass


@contextlib.contextmanager
def suspended():
    """Plain torch, for work that involves no tensor of the simulated device."""
    with _disable_current_modes(), contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def nothing(*args, **kwargs):
    pass


def install_device_modules():
    common = {
        "get_rng_state": GENERATOR.get_state,
        "set_rng_state": GENERATOR.set_state,
        "manual_seed": GENERATOR.manual_seed,
        "synchronize": nothing,
        "empty_cache": nothing,
    }
    vars(torch.mps).update(common, is_available=lambda: IS_APPLE, device_count=lambda: int(IS_APPLE))
    torch.backends.mps.is_available = torch.mps.is_available
    torch.accelerator.current_accelerator = lambda **_: torch.device(DEVICE.type)
    torch.accelerator.synchronize = nothing
    if IS_APPLE:
        torch.cuda.is_available = lambda: False
        torch.backends.mps.is_macos_or_newer = lambda *_: True
        return
    vars(torch.cuda).update(
        common,
        _lazy_init=nothing,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=nothing,
        device=lambda _: contextlib.nullcontext(),
        get_sync_debug_mode=lambda: SYNC_MODE[0],
        set_sync_debug_mode=lambda mode: SYNC_MODE.__setitem__(0, mode),
        get_device_capability=lambda *a: (9, 0),
        get_device_name=lambda *a: "simulated",
        is_bf16_supported=lambda *a, **k: True,
        default_generators=(GENERATOR,),
        manual_seed_all=GENERATOR.manual_seed,
        is_current_stream_capturing=lambda: tape is not None,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda s: contextlib.nullcontext(),
        CUDAGraph=Graph,
        graph=capturing,
        graph_pool_handle=object,
    )
    torch._C._cuda_endAllocateToPool = nothing
    torch.cuda.random.manual_seed = GENERATOR.manual_seed


def install():
    import torch._dynamo
    import torch.optim.optimizer as optimizer

    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    if not IS_APPLE:
        optimizer._foreach_supported_types.append(OnCuda)
    install_device_modules()
    torch.export.export = suspended()(torch.export.export)
    torch.onnx.export = suspended()(torch.onnx.export)
    torch.dummy.is_available = lambda: False  # Optimizers would ask it for a stream.
    torch._has_compatible_shallow_copy_type = lambda a, b: isinstance(a, OnCuda) == isinstance(b, OnCuda)
    torch.compile = lambda model, **_: model
    Mode().__enter__()
    Disguise().__enter__()


def pytest_configure():
    install()


if __name__ == "__main__":
    install()
    from muonbench.cli import main

    try:
        main(sys.argv[1:])
    finally:
        print(dict(COUNTS), file=sys.stderr)
