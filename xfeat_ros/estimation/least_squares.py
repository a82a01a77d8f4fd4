"""The steps of robust Gauss-Newton, for kernels.

Residuals are whitened: each is divided by the standard deviation that its measurement states. `chi2` is a measurement's
sum of squared residuals. The residual scale is the ratio of the actual residuals to the stated ones. The loss is
Geman-McClure's, with a cutoff of `CUTOFF_SIGMAS` times the residual scale.
"""

import math

import numpy as np

from xfeat_ros.geometry.linear_algebra import compute_trace, invert_matrix
from xfeat_ros.utils.arrays import Array, Double2D
from xfeat_ros.utils.jit import kernel, subroutine

CUTOFF_SIGMAS = 3.0
MIN_RESIDUAL_SCALE = 0.5  # Residuals may show the matches to be better than stated, but no more than this.
MAX_STEPS = 12
CONVERGED_CHI2 = 0.1
# A quantile of the residuals' norms, and its value at a residual scale of one, for two residuals per measurement.
MEDIAN_2D = (1 / 2, 1.177)


@subroutine
def compute_robust_weight(chi2: float, residual_scale: float) -> float:
    return 1 / (1 + chi2 / (CUTOFF_SIGMAS * residual_scale) ** 2) ** 2


@subroutine
def estimate_residual_scale(chi2: Array, quantile: tuple[float, float]) -> float:
    """Return the residual scale that `quantile` of `chi2` (N,) implies, by bisection to one part in a hundred."""
    low, high = MIN_RESIDUAL_SCALE, 1e4
    for _ in range(10):
        middle = math.sqrt(low * high)
        limit = (middle * quantile[1]) ** 2
        count_below = 0
        for i in range(len(chi2)):
            count_below += chi2[i] < limit
        low, high = (low, middle) if count_below > quantile[0] * len(chi2) else (middle, high)
    return low


@subroutine
def build_normal_equations(jacobians: Array, chi2: Array, residual_scale: float) -> Array:
    """Return [J'WJ | J'Wr] (P, P + 1). `jacobians` (P + 1, R) holds J', and the R residuals as its last row."""
    size, count = len(jacobians) - 1, len(chi2)
    system = np.empty((size, size + 1))
    weights = np.empty(count)
    for i in range(count):
        weights[i] = compute_robust_weight(chi2[i], residual_scale)
    for a in range(size):
        for b in range(a, size + 1):
            total = 0.0
            for i in range(count):
                total += weights[i] * jacobians[a, i] * jacobians[b, i]
            system[a, b] = total
            if b < size:
                system[b, a] = total
    return system


@subroutine
def invert_normal_equations(system: Array) -> Array:
    """Return the covariance (P, P) of `system` (P, :). It is large, and not an error, in unconstrained directions."""
    return invert_matrix(system, 1e-12 * compute_trace(system, 0, len(system)) + 1e-9)


@subroutine
def solve_normal_equations(system: Array) -> tuple[Array, float]:
    """Return the Gauss-Newton step (P,) of `system` (P, P + 1), and the decrease in chi-square that it predicts."""
    size = len(system)
    covariance = invert_normal_equations(system)
    step = np.zeros(size)
    decrease = 0.0
    for a in range(size):
        for b in range(size):
            step[a] -= covariance[a, b] * system[b, size]
        decrease -= step[a] * system[a, size]
    return step, decrease


@kernel
def invert_information(system: Double2D) -> Array:
    """Return `invert_normal_equations` of an information matrix (P, P), or of normal equations (P, P + 1)."""
    return invert_normal_equations(system)
