"""Every patch that gpuws makes to another library, and every private name of one that it uses.

gpuws is a guest in the user's process, so each has a reason, a check that it still fits the installed release, and a
safe way to do without it. The checks import nothing, and start no device.
"""

import inspect
import operator
import sys
from typing import NamedTuple

from ._origins import library_class


class Reliance(NamedTuple):
    module: str  # It matters only once the user has imported this.
    names: tuple[str, ...]  # Each is "module:attribute". After a function, "(name)" is an attribute that it must use.
    reason: str
    without: str  # What happens if it no longer fits.
    patch: str = ""  # What is replaced, and for how long.
    needed_to_store: tuple[str, ...] = ()  # The classes whose objects are refused if it no longer fits.


def _in(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names.split())


_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"

RELIANCES = {
    # Patches.
    "audit hook": Reliance(
        "sys",
        _in("sys", "addaudithook _getframe"),
        "Nothing else sees every file that Python opens. Wrapping `open` misses bz2, tarfile and io.FileIO.",
        "only what inotify sees, and files that are named, count as read",
        patch="from the first evaluation on, since Python cannot remove one",
    ),
    "path functions": Reliance(
        "os",
        _in("os", "stat lstat access fsencode path.expanduser"),
        "Looking for a file, and handing its path to native code, raise no audit event.",
        "such a file counts only if it is named, or inotify sees it read",
        patch="during an evaluation",
    ),
    "Arrow's files": Reliance(
        "pyarrow",
        _in("pyarrow", "memory_map OSFile"),
        "These open a file natively, with no sign beforehand of where it is.",
        "such a file counts only if it is named, or inotify sees it read",
        patch="during an evaluation",
    ),
    "HDF5's data sets": Reliance(
        "h5py",
        _in("h5py", "Dataset.__getitem__ Dataset.read_direct"),
        "Only a data set knows which other files hold its data.",
        "those files count only if they are named, or inotify sees them read",
        patch="during an evaluation",
    ),
    "CuPy's allocator": Reliance(
        "cupy",
        _in("cupy.cuda", "get_allocator set_allocator"),
        "A failed allocation is tried again after gpuws has made room.",
        "CuPy's own error is raised",
        patch="while the extension is loaded and `reclaim` is on",
    ),
    "CuPy's graph captures": Reliance(
        "cupy",
        _in("cupy.cuda.stream", "_BaseStream.begin_capture _BaseStream.end_capture"),
        "The driver does not say whether another thread is capturing, and a fence would spoil its capture.",
        "gpuws's own threads make no fence, so memory is given back later",
        patch="from the start of the CUDA backend on",
    ),
    "PyTorch's graph captures": Reliance(
        "torch.cuda",
        _in("torch.cuda.graphs", "CUDAGraph.capture_begin CUDAGraph.capture_end"),
        "As for CuPy's.",
        "gpuws's own threads make no fence, so memory is given back later",
        patch="from the start of the CUDA backend on",
    ),
    "errors of CuPy's destructors": Reliance(
        "sys",
        _in("sys", "unraisablehook excepthook"),
        "After a fatal CUDA error, each destructor would print that error again.",
        "they do print it",
        patch="after a fatal CUDA error",
    ),
    "CuPy's generators": Reliance(
        "cupy",
        (
            *_in("cupy.random._generator", "_random_states RandomState.seed(_rk_seed) RandomState.seed(_generator)"),
            *_in("cupy.random._bit_generator", "_cuRANDGenerator"),
        ),
        "cuRAND cannot tell its state, so gpuws must know the seed that each generator started from.",
        "a declaration is evaluated every time, unless it holds work",
        patch="`RandomState.seed`, from CuPy's import on",
    ),
    "cuRAND's calls": Reliance(
        "cupy_backends.cuda.libs.curand",
        _in("cupy_backends.cuda.libs.curand", "generate generateUniform generateNormal generateLogNormal"),
        "Their count since the seed stands for a generator's state.",
        "a declaration is evaluated every time, unless it holds work",
        patch="from the first use of a CuPy generator on",
    ),
    "seeding functions": Reliance(
        "numpy.random",
        ("random:_inst", *_in("numpy.random.mtrand", "_rand _rand._bit_generator")),
        "Setting the seed that a generator already had, or reading its state and putting that back, leaves no trace.",
        "a declaration is evaluated every time, unless it holds work",
        patch="those of Python, NumPy and PyTorch, during an evaluation; the first two's during a cell that seeds",
    ),
    "PyTorch's load_state_dict": Reliance(
        "torch.nn",
        _in("torch.nn", "Module._load_from_state_dict"),
        "Writing to attached parameters would end the process, and no public hook covers every module.",
        "a model cannot be attached",
        patch="from the first attachment of a model on",
    ),
    "PyTorch's allocator settings": Reliance(
        "torch",
        _in("torch._C", "_accelerator_setAllocatorSettings"),
        "A model that lies in one segment is held twice while it moves into the workspace.",
        "moving a model in may need twice its room",
        patch="expandable segments are on during an evaluation",
    ),
    "Dask's serializers": Reliance(
        "distributed",
        _in("distributed.protocol.serialize", "dask_serialize.register dask_deserialize.register"),
        "Dask's own serializer of CuPy arrays needs RMM.",
        "a cluster cannot be used",
        patch="those of CuPy arrays, once a cluster is used without RMM",
    ),
    "ipykernel's shell stream": Reliance(
        "ipykernel.kernelbase",
        _in("zmq.eventloop.zmqstream", "ZMQStream.on_recv(_recv_callback)"),
        "A click in the panel would otherwise wait behind every cell that Run All has sent.",
        "the click waits its turn",
        patch="its callback, while a panel is open",
    ),
    "the profile function": Reliance(
        "sys",
        _in("sys", "getprofile setprofile"),
        "Only running the code shows which methods of the user's classes an evaluation calls.",
        "such a declaration fails",
        patch="during an evaluation that may call them, on Python 3.11. Later releases have `sys.monitoring`",
    ),
    # Private names.
    "Python's exception tables": Reliance(
        "dis",
        _in("dis", "Bytecode.__init__(exception_entries)"),
        "What a `try` covers is part of a function's code, and the attribute that decodes it is not documented.",
        "a declaration that calls the user's functions fails",
    ),
    "PyTorch's tensors": Reliance(
        "torch",
        (
            *_in("torch._C", "_set_conj _set_neg _storage_Use_Count TensorBase.data"),
            *_in("torch", "Tensor._make_subclass Tensor._base Tensor._backward_hooks UntypedStorage._cdata"),
            *_in("torch._utils", "_set_obj_state"),
        ),
        "PyTorch has no public way to move a tensor to other memory, or to make one again exactly as it was.",
        "tensors cannot be declared or kept",
        needed_to_store=("torch:Tensor",),
    ),
    "PyTorch's storages": Reliance(
        "torch",
        _in("torch", "UntypedStorage._cdata"),
        "A storage on foreign memory cannot be resized, and no call changes that. So gpuws gives the memory to a "
        "resizable one, through the fields of `c10::StorageImpl`, whose places it checks each time.",
        "a kept tensor cannot grow in place",
    ),
    "PyTorch's gradient scaler": Reliance(
        "torch.amp",
        _in("torch.amp", "GradScaler.update(_per_optimizer_states)"),
        "It refuses to be pickled in mid-step, which is when an automatic checkpoint is taken.",
        "it is stored with its notes on the present step",
    ),
    "PyTorch's overrides": Reliance(
        "torch",
        _in("torch._C", "DisableTorchFunction"),
        "Looking at a tensor should run none of the user's code.",
        "a subclass's __torch_function__ sees gpuws look at it",
    ),
    "PyTorch's modules": Reliance(
        "torch.nn",
        _in("torch.nn", "Module.__init__(_parameters) Module.__init__(_modules) Module.__init__(_forward_hooks)"),
        "A module's hooks and parameters must be stored as the objects that they are.",
        "modules cannot be declared or kept",
        needed_to_store=("torch.nn:Module",),
    ),
    "PyTorch's parametrizations": Reliance(
        "torch.nn.utils.parametrize",
        _in("torch.nn.utils.parametrize", "_inject_new_class _inject_property"),
        "PyTorch refuses to pickle a parametrized module.",
        "parametrized modules cannot be declared or kept",
        needed_to_store=("torch.nn.utils.parametrize:ParametrizationList",),
    ),
    "PyTorch's schedulers": Reliance(
        "torch.optim",
        _in("torch.optim.lr_scheduler", "LRScheduler.step(_opt_called) LRScheduler.step(_wrapped_by_lr_sched)"),
        "A scheduler wraps its optimizer's `step` in a function that cannot be pickled.",
        "a scheduler may warn, after a restart, that its optimizer's step was replaced",
    ),
    "PyTorch's compiled modules": Reliance(
        "torch._dynamo",
        _in("torch._dynamo.eval_frame", "OptimizedModule.__init__(_orig_mod)"),
        "Compiling a module is no change to it.",
        "a compiled module is compared as any other is",
    ),
    "PyTorch's default device": Reliance(
        "torch",
        _in("torch.overrides", "_get_current_function_mode_stack"),
        "`torch.get_default_device` would start CUDA.",
        "that function is asked after all",
    ),
    "PyTorch's queued seeds": Reliance(
        "torch.cuda",
        _in("torch.cuda", "_lazy_call _lazy_seed_tracker.get_calls"),
        "Until CUDA starts, PyTorch keeps its seed in a queue, and asking for it would start CUDA.",
        "a declaration is evaluated every time, unless it holds work",
    ),
    "DataLoader's iterator": Reliance(
        "torch.utils.data",
        (
            *_in("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index(_sampler_iter)"),
            *(
                f"{_LOADER}.__init__({name})"
                for name in ("_dataset", "_collate_fn", "_num_workers", "_persistent_workers")
            ),
            "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__(_prefetch_factor)",
        ),
        "A run passes over the batches that it has had without loading them, and must know if workers draw numbers.",
        "those batches are loaded again, and persistent workers are not refused",
        patch="the iterator's sampler, within a resume cell; the loader's `collate_fn`, while its workers start",
    ),
    "pandas' shared memory": Reliance(
        "pandas",
        (
            *_in("pandas.core.internals.managers", "BaseBlockManager"),
            *_in("pandas._libs.internals", "Block.refs BlockValuesRefs.referenced_blocks"),
            *_in("pandas._libs.internals", "BlockValuesRefs.add_reference BlockValuesRefs.add_index_reference"),
            *_in("pandas", "Index._references"),
        ),
        "Pickling drops the list by which pandas knows that two tables share memory.",
        "tables cannot be declared or kept",
        needed_to_store=("pandas:DataFrame", "pandas:Series", "pandas:Index"),
    ),
    "pandas' columns": Reliance(
        "pandas",
        (
            *_in("pandas", "DataFrame._iter_column_arrays Series._values"),
            *_in("pandas.core.arrays._mixins", "NDArrayBackedExtensionArray._ndarray"),
        ),
        "Equal tables may gather their columns into blocks in different ways.",
        "a table that a declaration reads cannot be compared",
    ),
    "SciPy's sparse matrices": Reliance(
        "scipy.sparse",
        _in("scipy.sparse._data", "_data_matrix"),
        "Sorting a matrix's indices in place is no change to it.",
        "it counts as a change",
    ),
    "Transformers' tokenizers": Reliance(
        "transformers.tokenization_utils_tokenizers",
        _in("transformers.tokenization_utils_tokenizers", "TokenizersBackend.__init__(_tokenizer)"),
        "Each call sets truncation and padding on the inner tokenizer, which is no change to it.",
        "it counts as a change",
    ),
    "pyplot's open figures": Reliance(
        "matplotlib.pyplot",
        (
            "matplotlib._pylab_helpers:Gcf.get_all_fig_managers",
            "matplotlib.figure:Figure.__getstate__(_restore_to_pylab)",
        ),
        "Each public way to get an open figure makes it the current one, and so does loading a copy of it.",
        "figures cannot be declared or kept",
        needed_to_store=("matplotlib.figure:Figure",),
    ),
    "Matplotlib's transforms": Reliance(
        "matplotlib.figure",
        _in("matplotlib.transforms", "TransformNode.__init__(_parents)"),
        "Each has the addresses of others, which differ between equal figures.",
        "a figure that is made again counts as changed",
    ),
    "JAX's arrays": Reliance(
        "jax",
        _in("jax._src.array", "ArrayImpl"),
        "`jax.Array` also matches tracers and keys, which have no memory of their own.",
        "they are stored by JAX's own pickling, as a copy",
    ),
    "JAX's pool": Reliance(
        "jax",
        _in("jax._src.xla_bridge", "_backends"),
        "Every public way to list JAX's devices would start it, and so make the pool.",
        "reports do not name JAX's preallocation",
    ),
    "Dask's tasks": Reliance(
        "dask.array",
        _in("dask._task_spec", "Task.func Task.args Task.kwargs DataNode.value"),
        "A task remembers its token once it is used, and the public module of these classes may not be imported.",
        "computing a Dask array counts as a change to it",
    ),
    "Dask's workers": Reliance(
        "distributed",
        ("distributed:Worker._instances",),
        "`get_worker` answers only within a task.",
        "a worker's workspace is found only within a task",
    ),
    "IPython's scripts": Reliance(
        "IPython",
        _in("IPython.core.interactiveshell", "InteractiveShell.new_main_mod(_main_mod_cache)"),
        "IPython keeps the variables of each script that %run ran, and they may hold arrays.",
        "those variables are neither named as holders nor released",
    ),
    "NumPy's masks and mapped files": Reliance(
        "numpy.ma",
        ("numpy.ma:MaskedArray.__array_finalize__(_mask)", "numpy:memmap.__array_finalize__(_mmap)"),
        "Reading the public mask makes a new view, and a memmap's mapping cannot be stored.",
        "such an array cannot be compared or kept",
    ),
    "CuPy's contiguity flag": Reliance(
        "cupy",
        _in("cupy", "ndarray._c_contiguous"),
        "`flags` makes an object for each argument of each launch.",
        "a kernel cannot be launched",
    ),
    "idle threads": Reliance(
        "concurrent.futures.thread",
        ("concurrent.futures.thread:_worker", "threading:Thread.run(_target)", "sys:_current_frames"),
        "Python does not say whose a thread is, or that a pool's worker is waiting for a task.",
        "every such thread counts as one that may be using an array",
    ),
    "the size of a ZIP directory": Reliance(
        "zipfile",
        _in("zipfile", "_EndRecData"),
        "ZipFile reads all of it at once, and has no public way to ask its size first.",
        "an archive with a huge directory is read rather than refused",
    ),
    "Python's own unpickler": Reliance(
        "pickle",
        _in("pickle", "_Unpickler.dispatch _Unpickler.pop_mark(metastack) _Unpickler.load_memoize(memo)"),
        "Only the unpickler that is written in Python lets a live container stand in for a stored one.",
        "gpuws cannot be imported",
    ),
    "ctypes' libraries": Reliance(
        "ctypes",
        _in("ctypes", "_Pointer _SimpleCData CDLL._handle CDLL._name"),
        "ctypes documents these, and has no other way to unload a library.",
        "native libraries cannot be used",
    ),
}
_NEEDED_TO_STORE = [(key, *name.split(":")) for key, each in RELIANCES.items() for name in each.needed_to_store]
_known_to_fit: set[str] = set()  # Every recording asks about each of its classes.


def _is_there(name: str) -> bool:
    name, _, used = name.removesuffix(")").partition("(")
    module, _, path = name.partition(":")
    try:
        found = operator.attrgetter(path)(sys.modules[module])
    except (AttributeError, KeyError):
        return False
    code = getattr(inspect.unwrap(found), "__code__", None) if used else None
    # Other libraries patch these too, as torch.compile does Module.__init__. Their code says nothing of the original.
    return code is None or code.co_qualname != path or used in code.co_names or used in code.co_consts


def missing_names(key: str) -> list[str]:
    reliance = RELIANCES[key]
    return [name for name in reliance.names if not _is_there(name)] if reliance.module in sys.modules else []


def fits(key: str) -> bool:
    """A library that is not imported fits."""
    return not missing_names(key)


def problem_with(key: str) -> str | None:
    if not (missing := missing_names(key)):
        return None
    name = missing[0].replace(":", ".")
    return f"gpuws relies on {name}, which the installed release lacks, so {RELIANCES[key].without}"


def why_unstorable(kind: type) -> str | None:
    """An object that could not be made again is refused now, while the live one still works."""
    for key, module, name in _NEEDED_TO_STORE:
        if key not in _known_to_fit and issubclass(kind, library_class(module, name)):
            if problem := problem_with(key):
                return problem
            _known_to_fit.add(key)
    return None
