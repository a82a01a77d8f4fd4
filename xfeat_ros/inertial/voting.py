"""Solves for one new state, with the sensors that agree on it.

Each set of sensors has the cost of its solution plus a penalty for each sensor that it leaves out. The least sum wins.
The penalties are chi-squares that rank the faults: wheels slip most often, and an IMU together with the wheels outvotes
the camera, although neither does alone.
"""

import math
from itertools import product

import numpy as np

from xfeat_ros.inertial.factors import (
    ACCELEROMETER,
    CAMERA_POSITION,
    CAMERA_ROTATION,
    GYROSCOPE,
    IMU_ROTATION,
    WHEEL_CLOCK,
    WHEEL_FACTORS,
    WHEEL_ROTATION,
    WHEELS,
)
from xfeat_ros.inertial.window import Optimum, StateWindow
from xfeat_ros.utils.arrays import Array

WHEEL_PENALTY = 25.0
ACCELEROMETER_PENALTY = 35.0
IMU_PENALTY = 45.0
VERIFIED_IMU_PENALTY = 60.0  # It has agreed with the camera in turns, so it wins if the wheels agree with both.
CAMERA_PENALTY = 50.0
WEAK_CAMERA_PENALTY = 30.0  # A gyroscope alone outvotes it.
SECOND_FAULT_PENALTY = 40.0  # for each further sensor that fails at the same time
MAX_OUTVOTING_FACTOR_CHANGE = 0.1  # Wheels whose factors must change to agree with the IMU do not confirm it.
# No solution may need a calibration beyond these limits.
WHEEL_FACTOR_LIMITS = (0.4, 2.5)
MAX_IMU_ROTATION_RAD = math.radians(20)


def select_sensors(
    window: StateWindow, is_trusted: Array, is_imu_verified: bool, is_camera_weak: bool
) -> tuple[Array, Optimum]:
    """Return the groups (G,) that the newest state uses, and their optimum. `window` has no other state's factors.

    Available groups that are not `is_trusted` (G,) can vote, but are used only if they help to outvote the camera.
    """
    rows = window.linearise()
    is_available = window.states["is_available"][-1]

    def solve_groups(is_used: Array) -> Optimum:
        optimum = window.solve_system(window.build_system(rows, is_used[None]))
        is_plausible = is_calibration_plausible(window.values + optimum.step)
        if is_used[CAMERA_ROTATION] != is_available[CAMERA_ROTATION]:
            is_plausible &= abs(optimum.step[WHEEL_FACTORS:WHEEL_ROTATION]).max() < MAX_OUTVOTING_FACTOR_CHANGE
        return optimum if is_plausible else optimum._replace(cost=math.inf)

    is_used = is_available & is_trusted
    if (optimum := solve_groups(is_used)).cost < WHEEL_PENALTY:
        return is_used, optimum
    best_cost = math.inf
    for penalty, groups in _list_candidates(is_available, is_imu_verified, is_camera_weak):
        if penalty < best_cost and penalty + (candidate := solve_groups(groups)).cost < best_cost:
            best_cost = penalty + candidate.cost
            is_used, optimum = groups, candidate
    if is_used[CAMERA_ROTATION] == is_available[CAMERA_ROTATION] and (is_used & ~is_trusted).any():
        return is_used & is_trusted, solve_groups(is_used & is_trusted)
    return is_used, optimum


def is_calibration_plausible(values: Array) -> bool:
    factors = values[WHEEL_FACTORS:WHEEL_ROTATION].tolist()
    is_rotation_plausible = math.hypot(*values[IMU_ROTATION:WHEEL_CLOCK].tolist()) < MAX_IMU_ROTATION_RAD
    return is_rotation_plausible and WHEEL_FACTOR_LIMITS[0] < min(factors) <= max(factors) < WHEEL_FACTOR_LIMITS[1]


def _list_candidates(is_available: Array, is_imu_verified: bool, is_camera_weak: bool) -> list[tuple[float, Array]]:
    """Return (penalty, groups (G,)) for each set of sensors that may be right, the least penalty first."""
    imu_options = [
        (0.0, []),
        (ACCELEROMETER_PENALTY, [ACCELEROMETER]),
        (VERIFIED_IMU_PENALTY if is_imu_verified else IMU_PENALTY, [GYROSCOPE, ACCELEROMETER]),
    ]
    wheel_options = [(0.0, []), (WHEEL_PENALTY, [WHEELS])]
    camera_options = [
        (0.0, []),
        (WEAK_CAMERA_PENALTY if is_camera_weak else CAMERA_PENALTY, [CAMERA_ROTATION, CAMERA_POSITION]),
    ]
    candidates = []
    for options in product(imu_options, wheel_options, camera_options):
        if all(not groups or is_available[groups[0]] for _, groups in options):
            is_used = is_available.copy()
            is_used[np.array([group for _, groups in options for group in groups], int)] = False
            can_outvote = is_used[GYROSCOPE] and (is_used[WHEELS] or is_camera_weak)
            if can_outvote or is_used[CAMERA_ROTATION] == is_available[CAMERA_ROTATION]:
                penalties = [penalty for penalty, groups in options if groups]
                candidates.append((sum(penalties) + SECOND_FAULT_PENALTY * len(penalties[1:]), is_used))
    return sorted(candidates, key=lambda candidate: candidate[0])
