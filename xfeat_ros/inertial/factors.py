"""The factors of the IMU, the wheels and the camera between the states of a body.

The parameters are one vector: the shared values, and then a position, a rotation and a velocity for each state. Lengths
are in metres. A state's rotation is a small rotation about the world's axes, applied to its constant `orientation`. Its
velocity is the IMU's, along the body's axes. Each state has three residuals:

- IMU: the change of rotation, position and velocity since the previous state, without gravity, minus the preintegrated
  one. That is corrected to first order for the biases and the clock offset, and rotated by the extrinsics' error.
- Wheels: the motion since the previous state, minus the measured one after the wheels' calibration.
- Camera: the pose in the state of its keyframe, times the map's scale, minus the visual one.

The Jacobians are forward differences of these residuals, which takes about 20 µs for a state.
"""

import math
from typing import Annotated

import numpy as np

from xfeat_ros.geometry.linear_algebra import Vector, add_scaled, cross, load_vector, scale_vector
from xfeat_ros.geometry.quaternions import (
    Quaternion,
    apply_quaternion,
    exp_quaternion,
    invert_quaternion,
    load_quaternion,
    log_quaternion,
    multiply_quaternions,
)
from xfeat_ros.inertial.wheels import compute_motion
from xfeat_ros.utils.arrays import Array, Double1D, Row, define_table
from xfeat_ros.utils.jit import kernel, subroutine

# The first index of each shared value
# (3,) two angles and a magnitude, in the window's gravity frame. Until the body turns, a tilt of gravity is equivalent
# to one of the IMU. In these coordinates that equivalence is linear, so a linearised prior keeps it.
GRAVITY = 0
BIASES = 3  # (6,) of the gyroscope and of the accelerometer, along the camera's axes
IMU_CLOCK = 9  # the IMU's clock minus the camera's
IMU_ROTATION = 10  # (3,) the error of the rotation in `camera_from_imu`, about the camera's axes
WHEEL_CLOCK = 13
WHEEL_FACTORS = 14  # (2,) the true distance and angle over the measured ones
WHEEL_ROTATION = 16  # (3,) the error of the camera's rotation on the base
WHEEL_LEVER = 19  # (3,) the error of the camera's position relative to the centre of rotation
LOG_SCALE = 22  # the logarithm of the map's units per metre
SHARED_COUNT = 23
# The first index of each value within a state
POSITION, ROTATION, VELOCITY = 0, 3, 6
STATE_SIZE = 9

# The groups of a state's residuals, each of which is used or not. The last two are damping, with a residual of zero:
# they keep a motion that nothing measures where it is.
GYROSCOPE, ACCELEROMETER, WHEELS, CAMERA_ROTATION, CAMERA_POSITION, POSE_DAMPING, VELOCITY_DAMPING = range(7)
MEASURED_GROUP_COUNT = POSE_DAMPING
ROW_GROUPS = np.repeat(range(7), (3, 6, 6, 3, 3, 6, 3))
WHEEL_ROW, CAMERA_ROW, DAMPING_ROW, ROW_COUNT = 9, 15, 21, 30
UNMEASURED_POSITION_SIGMA_M = 100.0
UNMEASURED_ROTATION_SIGMA_RAD = 1.0
UNMEASURED_VELOCITY_SIGMA_M_PER_S = 10.0
DIFFERENCE_STEP = 1e-6

# One row for each state. A whitening matrix is lower triangular, so the rotation's rows hold without the others.
STATE = define_table(
    stamp_ns=int,
    keyframe_id=int,  # -1 unless it is a keyframe
    orientation=(float, (4,)),  # world from body
    previous=int,  # index of the state at which the IMU's and the wheels' motions begin, or -1
    reference=int,  # index of the state that the visual pose refers to, or -1
    is_origin=bool,  # Its position was not measured against the earlier states, and is held constant.
    is_available=(bool, (MEASURED_GROUP_COUNT,)),
    is_used=(bool, (MEASURED_GROUP_COUNT,)),
    period_s=float,
    imu_lever=(float, (3,)),
    imu_rotation=(float, (4,)),
    imu_increments=(float, (9,)),  # zero for the rotation, then the position and the velocity
    imu_values=(float, (7,)),  # the biases and the clock offset with which it was integrated
    imu_jacobian=(float, (9, 7)),  # by those
    imu_whitening=(float, (9, 9)),
    wheel_motion=(float, (6,)),
    wheel_clock_s=float,  # the clock offset with which it was read
    wheel_jacobian=(float, (6,)),  # by that
    wheel_whitening=(float, (6, 6)),
    camera_rotation=(float, (4,)),
    camera_position=(float, (3,)),
    camera_covariance=(float, (6, 6)),  # the rotation first
    camera_whitening=(float, (6, 6)),
)
# Numba takes no boolean subarray, so kernels get a view without those columns.
KERNEL_STATE = STATE[[name for name in STATE.names or () if name not in ("is_available", "is_used")]]
StateTable = Annotated[Array, KERNEL_STATE, 1]


@subroutine
def _load_at(values: Array, index: int) -> Vector:
    return values[index], values[index + 1], values[index + 2]


@subroutine
def _store_at(values: Array, index: int, vector: Vector) -> None:
    values[index], values[index + 1], values[index + 2] = vector


@subroutine
def _compute_orientation(state: Row, values: Array, start: int) -> Quaternion:
    return multiply_quaternions(exp_quaternion(_load_at(values, start + ROTATION)), load_quaternion(state.orientation))


@subroutine
def _compute_relative_pose(
    first: Quaternion, first_start: int, second: Quaternion, second_start: int, values: Array
) -> tuple[Quaternion, Vector]:
    """Return the pose of the second state in the first."""
    inverse = invert_quaternion(first)
    step = add_scaled(_load_at(values, second_start + POSITION), _load_at(values, first_start + POSITION), -1.0)
    return multiply_quaternions(inverse, second), apply_quaternion(inverse, step)


@subroutine
def compute_gravity(world_from_gravity: Array, values: Array) -> Vector:
    """Return gravity along the world's axes. Its first estimate is z of the quaternion `world_from_gravity`."""
    tilt = exp_quaternion((values[GRAVITY], values[GRAVITY + 1], 0.0))
    return apply_quaternion(
        multiply_quaternions(load_quaternion(world_from_gravity), tilt), (0.0, 0.0, values[GRAVITY + 2])
    )


@subroutine
def _write_imu_errors(
    state: Row, values: Array, rotation: Quaternion, translation: Vector, gravity: Vector, errors: Array
) -> None:
    """Write `errors` (9,). The relative pose and `gravity` are along the previous state's axes."""
    for a in range(9):
        errors[a] = state.imu_increments[a]
        for b in range(7):
            errors[a] += state.imu_jacobian[a, b] * (values[BIASES + b] - state.imu_values[b])
    period_s, lever = state.period_s, load_vector(state.imu_lever)
    start_velocity = _load_at(values, SHARED_COUNT + STATE_SIZE + VELOCITY)
    position = add_scaled(add_scaled(translation, apply_quaternion(rotation, lever), 1.0), lever, -1.0)
    position = add_scaled(position, add_scaled(start_velocity, gravity, period_s / 2), -period_s)
    velocity = apply_quaternion(rotation, _load_at(values, SHARED_COUNT + VELOCITY))
    velocity = add_scaled(velocity, add_scaled(start_velocity, gravity, period_s), -1.0)
    correction = exp_quaternion(_load_at(values, IMU_ROTATION))
    inverse = invert_quaternion(correction)
    expected = multiply_quaternions(inverse, multiply_quaternions(rotation, correction))
    measured = multiply_quaternions(exp_quaternion(_load_at(errors, 0)), load_quaternion(state.imu_rotation))
    _store_at(errors, 0, log_quaternion(multiply_quaternions(expected, invert_quaternion(measured))))
    _store_at(errors, 3, add_scaled(apply_quaternion(inverse, position), _load_at(errors, 3), -1.0))
    _store_at(errors, 6, add_scaled(apply_quaternion(inverse, velocity), _load_at(errors, 6), -1.0))


@subroutine
def calibrate_wheel_motion(chord: Vector, rotation_vector: Vector, values: Array) -> tuple[Vector, Vector]:
    """Return a measured motion or twist after the wheels' calibration in `values`."""
    correction = exp_quaternion(_load_at(values, WHEEL_ROTATION))
    chord = add_scaled(cross(rotation_vector, _load_at(values, WHEEL_LEVER)), chord, values[WHEEL_FACTORS])
    rotation_vector = scale_vector(rotation_vector, values[WHEEL_FACTORS + 1])
    return apply_quaternion(correction, chord), apply_quaternion(correction, rotation_vector)


@subroutine
def _write_residuals(
    states: Array, index: int, world_from_gravity: Array, values: Array, errors: Array, residuals: Array
) -> None:
    """Write the whitened `residuals` (ROW_COUNT,) of a state. `errors` (9,) is scratch space.

    `values` holds the shared values, and then those of that state, of its previous one and of its reference.
    """
    state = states[index]
    orientation = _compute_orientation(state, values, SHARED_COUNT)
    for a in range(ROW_COUNT):
        residuals[a] = 0.0
    for a in range(3):
        residuals[ROW_COUNT - 3 + a] = values[SHARED_COUNT + VELOCITY + a] / UNMEASURED_VELOCITY_SIGMA_M_PER_S
    if state.previous >= 0:
        start = SHARED_COUNT + STATE_SIZE
        previous = _compute_orientation(states[state.previous], values, start)
        rotation, translation = _compute_relative_pose(previous, start, orientation, SHARED_COUNT, values)
        gravity = apply_quaternion(invert_quaternion(previous), compute_gravity(world_from_gravity, values))
        _write_imu_errors(state, values, rotation, translation, gravity, errors)
        for a in range(9):
            for b in range(a + 1):
                residuals[a] += state.imu_whitening[a, b] * errors[b]

        for a in range(6):
            errors[a] = state.wheel_motion[a] + state.wheel_jacobian[a] * (values[WHEEL_CLOCK] - state.wheel_clock_s)
        measured_chord, measured_vector = calibrate_wheel_motion(_load_at(errors, 0), _load_at(errors, 3), values)
        chord, vector = compute_motion(rotation, translation)
        for a in range(3):
            for b in range(6):
                residuals[WHEEL_ROW + b] += state.wheel_whitening[b, a] * (chord[a] - measured_chord[a])
                residuals[WHEEL_ROW + b] += state.wheel_whitening[b, 3 + a] * (vector[a] - measured_vector[a])
            residuals[DAMPING_ROW + a] = chord[a] / UNMEASURED_POSITION_SIGMA_M
            residuals[DAMPING_ROW + 3 + a] = vector[a] / UNMEASURED_ROTATION_SIGMA_RAD
    if state.reference >= 0:
        start = SHARED_COUNT + 2 * STATE_SIZE
        reference = _compute_orientation(states[state.reference], values, start)
        rotation, translation = _compute_relative_pose(reference, start, orientation, SHARED_COUNT, values)
        measured = load_quaternion(state.camera_rotation)
        _store_at(errors, 0, log_quaternion(multiply_quaternions(rotation, invert_quaternion(measured))))
        translation = scale_vector(translation, math.exp(values[LOG_SCALE]))
        _store_at(errors, 3, add_scaled(translation, load_vector(state.camera_position), -1.0))
        for a in range(6):
            for b in range(a + 1):
                residuals[CAMERA_ROW + a] += state.camera_whitening[a, b] * errors[b]


@kernel
def linearise_factors(states: StateTable, values: Double1D, world_from_gravity: Double1D, first_index: int) -> Array:
    """Return the Jacobians and, as their last column, the residuals of the states from `first_index`: (R, P + 1)."""
    rows = np.zeros((ROW_COUNT * (len(states) - first_index), len(values) + 1))
    columns = np.empty(SHARED_COUNT + 3 * STATE_SIZE, np.int64)
    local_values, errors = np.empty(len(columns)), np.empty(9)
    residuals, shifted = np.empty(ROW_COUNT), np.empty(ROW_COUNT)
    for index in range(first_index, len(states)):
        indices = index, max(0, states[index].previous), max(0, states[index].reference)
        for p in range(len(columns)):
            offset = p - SHARED_COUNT
            columns[p] = p if offset < 0 else SHARED_COUNT + STATE_SIZE * indices[offset // 9] + offset % 9
            local_values[p] = values[columns[p]]
        first_row = ROW_COUNT * (index - first_index)
        for p in range(-1, len(columns)):
            if p >= 0:
                local_values[p] += DIFFERENCE_STEP
            _write_residuals(states, index, world_from_gravity, local_values, errors, shifted)
            if p >= 0:
                local_values[p] = values[columns[p]]
            for a in range(ROW_COUNT):
                if p >= 0:
                    rows[first_row + a, columns[p]] += (shifted[a] - residuals[a]) / DIFFERENCE_STEP
                else:
                    residuals[a] = shifted[a]
                    rows[first_row + a, len(values)] = shifted[a] if a < DAMPING_ROW else 0.0
    return rows


@kernel
def compute_state_pose(states: StateTable, values: Double1D, index: int, reference: int) -> Array:
    """Return the pose (4, 4) of the state at `index` in the one at `reference`, or in the world if that is -1."""
    start = SHARED_COUNT + STATE_SIZE * index
    rotation, translation = _compute_orientation(states[index], values, start), _load_at(values, start + POSITION)
    if reference >= 0:
        reference_start = SHARED_COUNT + STATE_SIZE * reference
        orientation = _compute_orientation(states[reference], values, reference_start)
        rotation, translation = _compute_relative_pose(orientation, reference_start, rotation, start, values)
    pose = np.zeros((4, 4))
    for k in range(3):
        pose[0, k], pose[1, k], pose[2, k] = apply_quaternion(
            rotation, (1.0 * (k == 0), 1.0 * (k == 1), 1.0 * (k == 2))
        )
        pose[k, 3] = translation[k]
    pose[3, 3] = 1.0
    return pose
