"""Numerical derivatives, as a reference for analytic Jacobians."""

import numpy as np


def differentiate(function, parameter_count, step_size=1e-6):
    """Return the Jacobian (..., parameter_count) of `function` at the zero vector, by central differences."""
    steps = step_size * np.eye(parameter_count)
    return np.stack([(function(step) - function(-step)) / (2 * step_size) for step in steps], axis=-1)
