"""The normal equations of bundle adjustment.

A landmark lies on a fixed ray r of its host keyframe h, at the inverse depth q. The keyframe k sees it along
p = r + q (c_h - c_k), where c are camera centres, and all vectors are along odom's axes. An observation has up to three
residuals:

- two for its bearing, unless k is the host: p / |p| along the bearing's error axes, in their lengths;
- one if its depth was measured: (q / |p| - measured inverse depth - disparity offset) / sigma.

Rays and error axes are first rotated by the angular velocity times the readout time times the row time, and centres
are moved likewise by the linear velocity. A keyframe's parameters are the translation of its body and the rotation
about it. A landmark has one parameter, so its Schur complement needs only a division.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from xfeat_ros.depth.measurements import OFFSET_TERM_COUNT
from xfeat_ros.estimation.least_squares import compute_robust_weight, estimate_residual_scale
from xfeat_ros.geometry.linear_algebra import (
    Vector,
    add_scaled,
    compute_norm,
    cross,
    dot,
    load_matrix,
    load_translation,
    load_vector,
    multiply_transposed,
    multiply_vector,
    rotate_vector,
    scale_vector,
)
from xfeat_ros.mapping.tables import LandmarkTable, ObservationTable
from xfeat_ros.utils.arrays import Array, Double1D, Double2D, Int1D, Row, define_table
from xfeat_ros.utils.jit import kernel, subroutine

# The median residual at a residual scale of one. The landmark's depth absorbs part of a bearing's two residuals.
BEARING_MEDIAN = (1 / 2, 1.0)
DEPTH_MEDIAN = (1 / 2, 0.674)
# The terms of one residual: its derivatives by the observer's position (3) and rotation (3), by the host's rotation (3)
# and by the calibration, and last its value. That by the host's position is minus that by the observer's.
CALIBRATION_TERM = 9
TERM_COUNT = CALIBRATION_TERM + OFFSET_TERM_COUNT + 2
# Residuals of one observer and host are buffered, so that their products use SIMD. A power of two would make the
# buffer's rows compete for the same cache sets.
BUFFER_LENGTH = 200

# The state of a keyframe's camera, along odom's axes.
VIEW = define_table(
    odom_from_camera=(float, (4, 4)),
    lever=(float, (3,)),  # from the body's origin to the camera's centre
    linear_velocity=(float, (3,)),
    angular_velocity=(float, (3,)),
    column=int,  # of its first parameter in the normal equations, or -1 if it is fixed
)


class Window(NamedTuple):
    """A bundle adjustment problem over S of the map's landmarks, at its current estimate."""

    views: Annotated[Array, VIEW, 1]
    landmarks: LandmarkTable  # Their inverse depths are the means of Gaussian priors.
    observations: ObservationTable
    indices: Int1D  # (S,) into `landmarks`
    inverse_depths: Double1D  # (S,)
    prior_sigma: float
    calibration: Double1D  # the terms of the disparity offset, and the readout time


@subroutine
def _compute_host_ray(landmark: Row, host: Row, readout_s: float) -> Vector:
    """Return the compensated ray of `landmark`, along odom's axes."""
    ray = multiply_vector(load_matrix(host.odom_from_camera), load_vector(landmark.ray))
    return rotate_vector(ray, scale_vector(load_vector(host.angular_velocity), landmark.row_time * readout_s))


@subroutine
def _compute_centre(view: Row, time_s: float) -> Vector:
    """Return the camera's centre, `time_s` after the exposure of its middle row."""
    return add_scaled(load_translation(view.odom_from_camera), load_vector(view.linear_velocity), time_s)


@subroutine
def _compute_depth_residual(observation: Row, inverse_depth: float, calibration: Array) -> float:
    """Return the residual of the `inverse_depth` from the observer."""
    error = inverse_depth - observation.inverse_depth
    for term in range(OFFSET_TERM_COUNT):
        error -= observation.offset_jacobian[term] * calibration[term]
    return float(error / observation.inverse_depth_sigma)


@kernel
def compute_residuals(window: Window) -> tuple[Array, tuple[float, float]]:
    """Return the residuals (3, O) of the landmarks' observations, NaN where absent, and two residual scales.

    The scales, of bearings and of depths, come from the landmarks with several observations: the others fit exactly.
    """
    views, landmarks, observations, indices, inverse_depths, _, calibration = window
    count = 0
    for index in indices:
        count += landmarks[index].observation_count
    residuals, chi2 = np.empty((3, count)), np.empty((2, count))
    count = bearing_count = depth_count = 0
    for i in range(len(indices)):
        landmark = landmarks[indices[i]]
        ray = _compute_host_ray(landmark, views[landmark.host], calibration[-1])
        origin = _compute_centre(views[landmark.host], landmark.row_time * calibration[-1])
        for j in range(landmark.first_observation, landmark.first_observation + landmark.observation_count):
            observation = observations[j]
            view = views[observation.keyframe]
            first = second = depth = math.nan
            time_s = observation.row_time * calibration[-1]
            point = add_scaled(ray, add_scaled(origin, _compute_centre(view, time_s), -1.0), inverse_depths[i])
            inverse_norm = 1 / compute_norm(point)
            if observation.keyframe != landmark.host:
                rotation_vector = scale_vector(load_vector(view.angular_velocity), -time_s)
                point = multiply_transposed(load_matrix(view.odom_from_camera), rotate_vector(point, rotation_vector))
                first = inverse_norm * dot(load_vector(observation.first_weight), point)
                second = inverse_norm * dot(load_vector(observation.second_weight), point)
            if observation.inverse_depth_sigma < math.inf:
                depth = _compute_depth_residual(observation, inverse_depths[i] * inverse_norm, calibration)
            residuals[0, count], residuals[1, count], residuals[2, count] = first, second, depth
            chi2[0, bearing_count], chi2[1, depth_count] = first**2 + second**2, depth**2
            bearing_count += chi2[0, bearing_count] >= 0
            depth_count += (chi2[1, depth_count] >= 0) & (landmark.observation_count > 1)
            count += 1
    bearing_scale = estimate_residual_scale(chi2[0, :bearing_count], BEARING_MEDIAN) if bearing_count else 1.0
    depth_scale = estimate_residual_scale(chi2[1, :depth_count], DEPTH_MEDIAN) if depth_count else 1.0
    return residuals, (bearing_scale, max(1.0, depth_scale))


@subroutine
def _flush_buffer(buffers: Array, lengths: Array, views: Array, observer: int, host: int, system: Array) -> None:
    """Add the products of the buffered terms of `observer` and `host` to `system`, and empty that buffer."""
    terms, length = buffers[observer], lengths[observer]
    lengths[observer] = 0
    if not length:
        return
    products = np.empty((TERM_COUNT, TERM_COUNT))
    for a in range(TERM_COUNT):
        for b in range(a + 1):
            total = 0.0
            for n in range(length):
                total += terms[a, n] * terms[b, n]
            products[a, b] = products[b, a] = total
    # Each parameter's term, its column in `system` and its sign, which is zero for a fixed pose.
    sources, targets, signs = (
        np.empty(TERM_COUNT + 3, np.int64),
        np.empty(TERM_COUNT + 3, np.int64),
        np.empty(TERM_COUNT + 3),
    )
    for p in range(TERM_COUNT + 3):
        sources[p] = p if p < 6 else p - 6 if p < 9 else p - 3
        if p < 12:
            column = views[observer if p < 6 else host].column
            targets[p] = column + p % 6
            signs[p] = 0.0 if column < 0 or observer == host else -1.0 if 6 <= p < 9 else 1.0
        else:
            targets[p], signs[p] = len(system) - TERM_COUNT - 3 + p, 1.0
    for p in range(len(signs)):
        for q in range(len(signs)):
            if signs[p] * signs[q]:
                system[targets[p], targets[q]] += signs[p] * signs[q] * products[sources[p], sources[q]]


@kernel
def build_window_equations(
    window: Window, residuals: Double2D, scales: tuple[float, float], size: int
) -> tuple[Array, Array, Array]:
    """Return J'WJ (P, P), the Schur rows (S, P), and the root (S,) of each inverse depth's information.

    The P = `size` columns are the free poses, the calibration and the residual. A landmark's Schur row is its row of
    J'WJ over that root. With a `size` of 1, the poses and the calibration are constant.
    """
    views, landmarks, observations, indices, inverse_depths, prior_sigma, calibration = window
    system, schur_rows, roots = np.zeros((size, size)), np.zeros((len(indices), size)), np.empty(len(indices))
    buffers, lengths = np.empty((len(views), TERM_COUNT, BUFFER_LENGTH)), np.zeros(len(views), np.int64)
    count = 0
    for i in range(len(indices)):
        landmark, inverse_depth = landmarks[indices[i]], inverse_depths[i]
        host = views[landmark.host]
        ray = _compute_host_ray(landmark, host, calibration[-1])
        host_arm = add_scaled(ray, load_vector(host.lever), inverse_depth)
        host_time_s = landmark.row_time * calibration[-1]
        origin = _compute_centre(host, host_time_s)
        host_rate = cross(load_vector(host.angular_velocity), ray)
        host_rate = scale_vector(
            add_scaled(host_rate, load_vector(host.linear_velocity), inverse_depth), landmark.row_time
        )
        information = prior_sigma**-2
        gradient = (inverse_depth - landmark.inverse_depth) * information
        for j in range(landmark.first_observation, landmark.first_observation + landmark.observation_count):
            observation = observations[j]
            k = observation.keyframe
            view = views[k]
            time_s = observation.row_time * calibration[-1]
            baseline = add_scaled(origin, _compute_centre(view, time_s), -1.0)
            point = add_scaled(ray, baseline, inverse_depth)
            inverse_norm = 1 / compute_norm(point)
            rate = scale_vector(load_vector(view.angular_velocity), observation.row_time)
            by_readout = add_scaled(host_rate, cross(point, rate), 1.0)
            by_readout = add_scaled(
                by_readout, load_vector(view.linear_velocity), -observation.row_time * inverse_depth
            )
            arm = add_scaled(point, load_vector(view.lever), inverse_depth)
            bearing_chi2 = residuals[0, count] ** 2 + residuals[1, count] ** 2
            bearing_weight = math.sqrt(compute_robust_weight(bearing_chi2, scales[0])) / scales[0]
            for axis in range(3):
                residual = residuals[axis, count]
                if math.isnan(residual):
                    continue
                # The weighted derivatives by `point`, by the inverse depth at a constant `point`, and by the offset.
                if axis < 2:
                    weight = bearing_weight
                    direction = load_vector(observation.second_weight if axis else observation.first_weight)
                    direction = multiply_vector(load_matrix(view.odom_from_camera), direction)
                    direction = rotate_vector(direction, scale_vector(rate, calibration[-1]))
                    by_point, by_depth, by_offset = scale_vector(direction, weight * inverse_norm), 0.0, 0.0
                else:
                    weight = math.sqrt(compute_robust_weight(residual**2, scales[1])) / scales[1]
                    by_offset = -weight / observation.inverse_depth_sigma
                    by_depth = -by_offset * inverse_norm
                    by_point = scale_vector(point, by_offset * inverse_depth * inverse_norm**3)
                by_depth += dot(by_point, baseline)
                information += by_depth**2
                gradient += by_depth * weight * residual
                if size == 1:
                    continue

                by_position = scale_vector(by_point, -inverse_depth)
                by_rotation, by_host_rotation = cross(by_point, arm), cross(host_arm, by_point)
                n = lengths[k]
                for a in range(3):
                    buffers[k, a, n] = by_position[a]
                    buffers[k, 3 + a, n] = by_rotation[a]
                    buffers[k, 6 + a, n] = by_host_rotation[a]
                    if k != landmark.host and view.column >= 0:
                        schur_rows[i, view.column + a] += by_depth * by_position[a]
                        schur_rows[i, view.column + 3 + a] += by_depth * by_rotation[a]
                    if k != landmark.host and host.column >= 0:
                        schur_rows[i, host.column + a] -= by_depth * by_position[a]
                        schur_rows[i, host.column + 3 + a] += by_depth * by_host_rotation[a]
                for term in range(OFFSET_TERM_COUNT + 1):
                    is_readout = term == OFFSET_TERM_COUNT
                    derivative = (
                        dot(by_point, by_readout) if is_readout else by_offset * observation.offset_jacobian[term]
                    )
                    buffers[k, CALIBRATION_TERM + term, n] = derivative
                    schur_rows[i, size - OFFSET_TERM_COUNT - 2 + term] += by_depth * derivative
                buffers[k, TERM_COUNT - 1, n] = weight * residual
                lengths[k] += 1
            count += 1

        schur_rows[i, size - 1] = gradient
        roots[i] = math.sqrt(information)
        for p in range(size):
            schur_rows[i, p] /= roots[i]
        is_last_of_host = i + 1 == len(indices) or landmarks[indices[i + 1]].host != landmark.host
        for k in range(len(views)):
            if is_last_of_host or lengths[k] > BUFFER_LENGTH - 3:
                _flush_buffer(buffers, lengths, views, k, landmark.host, system)
    return system, schur_rows, roots
