"""Order statistics and sorting for kernels. Numba's own take several times as long to compile."""

import numpy as np

from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.jit import subroutine


@subroutine
def select_median(values: Array) -> float:
    """Return the element at index N // 2 of the sorted `values` (N,), by quickselect, which reorders them."""
    middle, left, right = len(values) // 2, 0, len(values) - 1
    while left < right:
        pivot, i, j = values[middle], left, right
        while i <= j:
            while values[i] < pivot:
                i += 1
            while pivot < values[j]:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        left, right = (i if j < middle else left), (j if middle < i else right)
    return float(values[middle])


@subroutine
def sort_by_key(keys: Array, key_count: int) -> tuple[Array, Array]:
    """Return the stable order (N,) of `keys` (N,), and where each key starts in it (`key_count` + 1,)."""
    order = np.empty(len(keys), np.int64)
    starts = np.zeros(key_count + 1, np.int64)
    for key in keys:
        starts[key] += 1
    for key in range(key_count):
        starts[key + 1] += starts[key]
    for i in range(len(keys) - 1, -1, -1):
        starts[keys[i]] -= 1
        order[starts[keys[i]]] = i
    return order, starts
