"""Compiles the kernels of one small module in child processes, with an empty cache."""

import os
import subprocess
import sys

import pytest

from xfeat_ros.utils.jit import kernel

PROGRAM = """
import sys
import numpy as np
from xfeat_ros.features.sampling import sample_bilinear
from xfeat_ros.utils import jit

del jit._unloaded_kernels[1:]
{}
jit.load_kernels()
values = sample_bilinear(np.full((4, 4), 3, np.float32), np.array([[15, 16]], np.float32))
print(values, "child" if sample_bilinear.stats.cache_hits else "parent")
"""


@pytest.mark.parametrize(
    ("statement", "expected_compiler"),
    [
        ("", "child"),
        ("jit.write_cache_entry = lambda *_: None", "child"),  # as when no directory is writable
        ("sys.executable = '/bin/false'", "parent"),
        ("sample_bilinear._cache.key = 'of the source before an edit'", "parent"),
    ],
)
def test_a_child_compiles_a_kernel_and_the_parent_does_if_it_cannot(tmp_path, statement, expected_compiler):
    environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "XFEAT_CACHE_DIR"), str(tmp_path))
    command = [sys.executable, "-c", PROGRAM.format(statement)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == f"[3.] {expected_compiler}\n", result.stderr


def test_a_kernel_that_calls_a_kernel_is_rejected(monkeypatch):
    from xfeat_ros.features.sampling import sample_bilinear

    monkeypatch.setattr("xfeat_ros.utils.jit._unloaded_kernels", [])
    monkeypatch.setitem(globals(), "callee", sample_bilinear)

    @kernel
    def call_kernel():
        return callee  # noqa: F821

    with pytest.raises(TypeError, match="call_kernel calls the kernel callee"):
        call_kernel()
