"""Array type aliases, the definition of tables, and array helpers."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from xfeat_ros.utils.errors import InputError

Array = NDArray[Any]
# Parameter types of kernels: C-contiguous arrays, annotated with their dtype and their number of dimensions.
Bool1D = Annotated[Array, np.bool_, 1]
Bool2D = Annotated[Array, np.bool_, 2]
Int1D = Annotated[Array, np.int64, 1]
Byte1D = Annotated[Array, np.uint8, 1]
Byte2D = Annotated[Array, np.uint8, 2]
Float1D = Annotated[Array, np.float32, 1]
Float2D = Annotated[Array, np.float32, 2]
Float3D = Annotated[Array, np.float32, 3]
Double1D = Annotated[Array, np.float64, 1]
Double2D = Annotated[Array, np.float64, 2]
Double3D = Annotated[Array, np.float64, 3]
Row = Any  # one element of a table; kernels access its columns as attributes


def define_table(**columns: Any) -> np.dtype[Any]:
    """Return the structured dtype of a table. Each of `columns` is a dtype, or a tuple of a dtype and a shape."""
    return np.dtype(list(columns.items()), align=True)


def compute_upper_median(values: Array) -> float:
    """Return the element at index N // 2 of the sorted `values` (N,). It is much faster than `np.median`."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def replace_rows(array: Array, rows: int | Array, values: object) -> Array:
    """Return a copy of `array` with `values` assigned to `rows`."""
    result = array.copy()
    result[rows] = values
    return result


def validate_array(value: object, shape: tuple[int, ...], name: str) -> Array:
    """Return a float copy of `value`. Raise `InputError`, which names it `name`, unless its shape is `shape`."""
    try:
        if (array := np.array(value, float)).shape == shape:
            return array
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be {'x'.join(map(str, shape))} numbers (an array of shape {shape})")
