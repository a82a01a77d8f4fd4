"""Compiles kernels in child processes, which run this module and return each kernel as a cache entry.

A child never runs a kernel, so it can omit work that Numba does for a program that might. Whatever a child fails to
compile is left to the parent's unmodified Numba, which also reports the error.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any

from llvmlite import binding as llvm
from numba.core import codegen, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.targetconfig import ConfigStack

MANGLED_NAME_PREFIX = "_ZN"
PYTHON_WRAPPER_PREFIX = "_ZN7cpython"  # of the function through which Python calls a kernel

Job = tuple[str, str, Any, str]  # a kernel's module, its name, the Numba types of its parameters, and its cache key


def compile_jobs(jobs: Sequence[Job], store_entry: Callable[[Job, bytes], None]) -> None:
    """Compile `jobs` on up to two cores, and call `store_entry` with each that succeeds, from another thread."""
    queue = deque(jobs)

    def run_child(pop_job: Callable[[], Job]) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # It starts in the root directory, because Python searches the working directory for modules first.
        command = [sys.executable, "-m", __name__]
        with (
            suppress(IndexError, OSError, EOFError, pickle.PickleError),  # The queue is empty, or the child has ended.
            subprocess.Popen(command, bufsize=-1, cwd="/", env=environment, **pipes) as child,
        ):
            assert child.stdin and child.stdout
            while True:
                pickle.dump(job := pop_job(), child.stdin)
                child.stdin.flush()
                store_entry(job, pickle.load(child.stdout))

    # Adjacent jobs share subroutines, so the children start at opposite ends.
    with ThreadPoolExecutor(2) as executor:
        try:
            list(executor.map(run_child, [queue.popleft, queue.pop][: min(len(jobs), len(os.sched_getaffinity(0)))]))
        finally:
            queue.clear()


def _configure_numba() -> None:
    """Make Numba lower each subroutine once, and optimise it and emit its machine code only as a part of a kernel."""
    rtsys.initialize(cpu_target.target_context)
    library_type = codegen.JITCodeLibrary
    optimise_module, emit_module = library_type._optimize_final_module, library_type._finalize_final_module

    def finish_library(library: Any) -> None:
        module = library._final_module
        if any(function.name.startswith(PYTHON_WRAPPER_PREFIX) for function in module.functions):
            _hide_subroutine_symbols(module)
            optimise_module(library)
            emit_module(library)
        library._finalized = True

    library_type._optimize_final_module = lambda _: None
    library_type._finalize_final_module = finish_library
    codegen.JITCPUCodegen.set_env = lambda *_: None
    # Subroutines are cached by their caller's flags, which differ between a kernel and a subroutine to no effect.
    enter = ConfigStack.enter
    ConfigStack.enter = lambda stack, flags: enter(stack, stack.top() if len(stack) else flags)


def _hide_subroutine_symbols(module: Any) -> None:
    """Make the subroutines of a kernel's LLVM `module` private to it, and let their unused environments be dropped.

    Loading a kernel takes time for each symbol, and imports the module of each environment.
    """
    for function in module.functions:
        if function.linkage.name == "linkonce_odr" and function.name.startswith(MANGLED_NAME_PREFIX):
            function.linkage = "internal"
    for variable in module.global_variables:
        if variable.linkage.name == "common":
            variable.linkage = "linkonce_odr"


def _serialise_kernel(result: Any) -> bytes:
    """Return the cache entry of Numba's compile `result`, without the bitcode that only a calling kernel would need."""
    (name, library_format, (machine_code, _)), *remainder = result._reduce()
    # Numba learns from the bitcode which symbols the machine code defines.
    stub = llvm.parse_assembly(f'define void @"{result.fndesc.llvm_cpython_wrapper_name}"() {{ ret void }}')
    return bytes(serialize.dumps(((name, library_format, (machine_code, stub.as_bitcode())), *remainder)))


def _serve_jobs() -> None:
    """Answer each pickled `Job` on standard input with its pickled cache entry, until that input ends."""
    gc.disable()  # One collection for each job suffices, of the objects that it made.
    _configure_numba()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        module, name, signature, cache_key = pickle.load(sys.stdin.buffer)
        dispatcher = getattr(import_module(module), name)
        if dispatcher._cache.key != cache_key:  # The source has changed since the parent imported it.
            break
        with global_compiler_lock:
            result = dispatcher._compiler.compile(signature, None)
        pickle.dump(_serialise_kernel(result), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        gc.collect()
        gc.freeze()
    os._exit(0)  # Freeing the compiler's objects would take seconds.


if __name__ == "__main__":
    _serve_jobs()
