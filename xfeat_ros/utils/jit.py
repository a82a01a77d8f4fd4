"""The `kernel` and `subroutine` decorators, which compile functions with Numba, and the kernels' disk cache."""

import logging
import os
import pickle
import sys
from collections.abc import Callable
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

import numba
import numpy as np
from llvmlite import binding as llvm
from numba.core import serialize, types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import _nrt_python
from numba.core.types.containers import BaseTuple
from numba.extending import register_jitable

from xfeat_ros.utils.cache import compute_short_hash, get_cache_directory, read_cache_entry, write_cache_entry
from xfeat_ros.utils.kernel_compiler import compile_jobs

Function = TypeVar("Function", bound=Callable[..., Any])

# These flags let sums use SIMD but, unlike fastmath=True, keep NaN and infinity meaningful in comparisons.
# `isfinite` is not one: it is compiled as x - x, which they fold away.
FASTMATH_FLAGS = ("arcp", "contract", "nsz", "reassoc")
OPTIONS: dict[str, Any] = {"fastmath": set(FASTMATH_FLAGS), "error_model": "numpy", "no_cfunc_wrapper": True}
SCALAR_TYPES = {bool: types.boolean, int: types.int64, float: types.float64, np.float32: types.float32}

log = logging.getLogger(__name__)
_unloaded_kernels: list[Any] = []


def kernel(function: Function) -> Function:
    """Compile `function` for calls from Python, which release the GIL. The machine code is cached on disk.

    It is compiled on first use, or by `load_kernels` for the parameter types that its annotations give.
    """
    dispatcher = numba.njit(function, nogil=True, **OPTIONS)
    if not numba.config.DISABLE_JIT:
        dispatcher._cache = _KernelCache(function)
        _unloaded_kernels.append(dispatcher)
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """Let kernels call `function`, which is compiled into them. A call from Python is interpreted."""
    return cast(Function, register_jitable(**OPTIONS)(function))


def load_kernels() -> None:
    """Load or compile every imported kernel, so that no frame waits for one. Other argument types then raise."""
    if not _unloaded_kernels:
        return
    with global_compiler_lock:
        missing = {}
        for dispatcher in _unloaded_kernels:
            kernel_cache = dispatcher._cache
            for signature in _list_signatures(dispatcher):
                if signature not in dispatcher.overloads and not kernel_cache.read_entry(signature):
                    missing[dispatcher.__module__, dispatcher.__name__, signature, kernel_cache.key] = kernel_cache
        if jobs := [job for job in missing if job[0].startswith("xfeat_ros.")]:  # A child can import only these.
            _log_compilation_once()
            compile_jobs(jobs, lambda job, entry: missing[job].write_entry(job[2], entry))
        while _unloaded_kernels:
            dispatcher = _unloaded_kernels[-1]
            for signature in _list_signatures(dispatcher):
                dispatcher.compile(signature)
            dispatcher.disable_compile()
            _unloaded_kernels.pop()


@cache
def _list_signatures(dispatcher: Any) -> list[tuple[Any, ...]]:
    """Return each combination of parameter types that the annotations of the kernel `dispatcher` allow."""
    annotations = (value for name, value in dispatcher.py_func.__annotations__.items() if name != "return")
    return list(product(*map(_list_numba_types, annotations)))


def _list_numba_types(annotation: Any) -> list[Any]:
    """Return the Numba types of `annotation`: a scalar, an alias from `utils.arrays`, a tuple of those, or a union."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return [numba_type for argument in arguments for numba_type in _list_numba_types(argument)]
    if origin is Annotated:
        element_type, dimension_count = numba.from_dtype(np.dtype(arguments[1])), arguments[2]
        return [types.Array(element_type, dimension_count, "C") if dimension_count else element_type]
    if annotation in SCALAR_TYPES:
        return [SCALAR_TYPES[annotation]]
    members = product(*map(_list_numba_types, arguments or annotation.__annotations__.values()))
    return [BaseTuple.from_types(member_types, origin or annotation) for member_types in members]


class _KernelCache(NullCache):  # type: ignore[misc]
    """Stores each compiled signature of one kernel as a cache entry.

    Numba's own cache raises on a corrupt file, a full disk or a read-only home, and ignores edits to callees.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._entries: dict[Any, bytes | None] = {}  # by signature, until they are loaded

    @cached_property
    def key(self) -> str:
        """It changes with the CPU, and with the source of the kernel or of any subroutine."""
        return f"{cpu_target.target_context.codegen().magic_tuple()} {FASTMATH_FLAGS} {_hash_function(self._function)}"

    def read_entry(self, signature: Any) -> bytes | None:
        if not self._entries.get(signature):
            self._entries[signature] = read_cache_entry(*self._locate_entry(signature))
        return self._entries[signature]

    def write_entry(self, signature: Any, entry: bytes) -> None:
        """Store `entry` on disk, and keep it for `load_overload` in case no directory is writable."""
        self._entries[signature] = entry
        write_cache_entry(*self._locate_entry(signature), entry)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        if entry := self.read_entry(signature):
            del self._entries[signature]
            _register_runtime_symbols()
            return CompileResult._rebuild(target_context, *pickle.loads(entry))
        _log_compilation_once()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        write_cache_entry(*self._locate_entry(signature), serialize.dumps(result._reduce()))

    def _locate_entry(self, signature: Any) -> tuple[list[Path], str]:
        """Return the entry's candidate paths, beside the source and in the cache directory, and its key."""
        source = Path(self._function.__code__.co_filename)
        versions = sys.version, numba.__version__, np.__version__
        build = self._function.__module__, signature, *versions, numba.config.BOUNDSCHECK
        name = f"{self._function.__name__}-{compute_short_hash(str(build))}.kernel"
        directories = os.environ.get("NUMBA_CACHE_DIR") or source.with_name("__pycache__"), get_cache_directory()
        return [Path(directory, name) for directory in directories], self.key


@cache
def _hash_function(function: Callable[..., Any]) -> str:
    """Return a hash of the bytecode of `function`, of the functions that it calls, and of the globals that it reads."""
    code = function.__code__
    constants = [constant for constant in code.co_consts if constant is None or constant != function.__doc__]
    parts: list[object] = [function.__qualname__, code.co_code, code.co_names, constants]
    for name in code.co_names:
        value = function.__globals__.get(name)
        if hasattr(value, "py_func"):
            raise TypeError(f"{function.__name__} calls the kernel {name}; compiled code may call subroutines only")
        if isinstance(value, FunctionType):
            parts.append(_hash_function(value))
        elif isinstance(value, np.ndarray):
            parts.append((value.dtype, value.tolist()))
        elif isinstance(value, int | float | tuple | type | np.number | np.dtype):
            parts.append((value, getattr(value, "_fields", None)))
    return compute_short_hash(repr(parts))


@cache
def _register_runtime_symbols() -> None:
    """Let cached kernels call Numba's runtime. `rtsys.initialize` would also run LLVM's compiler, which takes 15 MB."""
    for name, address in _nrt_python.c_helpers.items():
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


@cache
def _log_compilation_once() -> None:
    log.warning("Compiling the tracker's kernels, which can take a minute. Later starts load them from cache.")
