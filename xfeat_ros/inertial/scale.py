"""A mono map's scale: its first estimate from the positions of an IMU or wheel odometry, and its observability."""

import math

import numpy as np

from xfeat_ros.inertial.factors import ACCELEROMETER, CAMERA_POSITION, LOG_SCALE, POSITION, VELOCITY, WHEELS
from xfeat_ros.inertial.window import StateWindow

LOG_SCALES = np.arange(math.log(1 / 300), math.log(1 / 0.03), 0.02)  # for scenes from 300 m to 3 cm away
MAX_SIGMA = 0.035  # of the scale's logarithm
MAX_FIT_SIGMAS = 3.09  # the 99.9% quantile of the normal distribution
DRIFT = 0.005  # of the map's positions, per √unit travelled
MIN_ACCELERATION_RANGE_M_PER_S2 = 0.2


def is_scale_observable(window: StateWindow) -> bool:
    """Return True if `window` has wheels, or a changing acceleration: a constant one is equivalent to a bias."""
    states = window.states
    if states["is_used"][:, WHEELS].any():
        return True
    velocities = [
        window.compute_pose(index)[:3, :3] @ window.values[window.get_columns(index, VELOCITY, 3)]
        for index in range(len(states))
    ]
    is_measured = (states["is_used"][:, ACCELEROMETER] & (states["previous"] >= 0))[1:]
    accelerations = np.diff(velocities, axis=0)[is_measured] / states["period_s"][1:][is_measured, None]
    return len(accelerations) > 1 and math.hypot(*np.ptp(accelerations, axis=0)) > MIN_ACCELERATION_RANGE_M_PER_S2


def find_scale(window: StateWindow) -> StateWindow | None:
    """Return `window` with the camera's positions and a scale, or None while the scale is unobservable.

    `window` uses none of these positions yet. The map's steps z and the window's p, with the
    covariances R and P, give the likelihood N(z; s p, s² P + R). It is evaluated for all scales s, since it is flat or
    has several peaks unless the scale is observable.
    """
    states = window.states
    is_measured = states["is_available"][:, CAMERA_POSITION] & (states["reference"] >= 0)
    if (count := np.count_nonzero(is_measured)) < 2:
        return None
    window, (_, _, _, covariance) = window.optimise()
    jacobian = np.zeros((count, 3, len(window.values)))
    noise = np.zeros((count, 3, count, 3))
    for row, index in enumerate(np.flatnonzero(is_measured).tolist()):
        state = states[index]
        rotation = window.compute_pose(int(state["reference"]))[:3, :3].T
        jacobian[row, :, window.get_columns(index, POSITION, 3)] = rotation
        jacobian[row, :, window.get_columns(state["reference"], POSITION, 3)] = -rotation
        drift_variance = DRIFT**2 * math.hypot(*state["camera_position"])
        noise[row, :, row] = state["camera_covariance"][3:, 3:] + drift_variance * np.eye(3)
    jacobian = jacobian.reshape(3 * count, -1)
    measured = states["camera_position"][is_measured].ravel()

    whitening = np.linalg.inv(np.linalg.cholesky(noise.reshape(3 * count, -1)))
    eigenvalues, axes = np.linalg.eigh(whitening @ jacobian @ covariance @ jacobian.T @ whitening.T)
    axes = whitening.T @ axes  # On these axes both P and R are diagonal.
    scales = np.exp(LOG_SCALES)[:, None]
    variances = 1 + scales**2 * np.maximum(eigenvalues, 0)
    chi2s = ((measured @ axes - scales * (jacobian @ window.values @ axes)) ** 2 / variances).sum(axis=1)
    costs = chi2s + np.log(variances).sum(axis=1)
    best_index = costs.argmin()
    weights = np.exp((costs.min() - costs) / 2)
    sigma = math.sqrt(weights @ (LOG_SCALES - LOG_SCALES[best_index]) ** 2 / weights.sum())
    is_within_range = 0 < best_index < len(LOG_SCALES) - 1
    if not (is_within_range and sigma < MAX_SIGMA and chi2s[best_index] < _compute_max_chi2(measured.size)):
        return None

    # The positions are linear at a constant scale, so they are solved first.
    is_used = states["is_used"].copy()
    is_used[:, CAMERA_POSITION] = is_measured
    indices = np.array([LOG_SCALE])
    window = window.replace_column("is_used", is_used).reset_values(indices, LOG_SCALES[best_index]).optimise()[0]
    window, optimum = window.reset_values(indices, LOG_SCALES[best_index], 1.0).optimise()
    return window if optimum.covariance[LOG_SCALE, LOG_SCALE] < MAX_SIGMA**2 else None


def _compute_max_chi2(degrees_of_freedom: int) -> float:
    """Return the chi-square quantile for `MAX_FIT_SIGMAS`, by the Wilson-Hilferty approximation."""
    variance = 2 / (9 * degrees_of_freedom)
    return degrees_of_freedom * (1 - variance + MAX_FIT_SIGMAS * math.sqrt(variance)) ** 3
