"""Bundle adjustment of the newest keyframes' poses, the landmarks' depths and the online calibration.

`window_equations` gives the residuals. The calibration and the inverse depths have Gaussian priors.
"""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.depth.measurements import OFFSET_TERM_COUNT
from xfeat_ros.estimation.least_squares import CUTOFF_SIGMAS
from xfeat_ros.geometry.linear_algebra import load_vector, rotate_in_place
from xfeat_ros.mapping.local_map import UNKNOWN_DEPTH_SIGMA, LocalMap
from xfeat_ros.mapping.tables import LandmarkTable, ObservationTable
from xfeat_ros.mapping.window_equations import VIEW, Window, build_window_equations, compute_residuals
from xfeat_ros.utils.arrays import Array, Bool1D, Double1D, Double3D, Int1D
from xfeat_ros.utils.jit import kernel

STEP_COUNT = 3
MAX_SAMPLE_SIZE = 3000
MAX_METRIC_SAMPLE_SIZE = 1000  # Measured depths make each landmark more informative.
DAMPING = 1e-7
# A disparity offset is observable through how it bends the scene. If less than this fraction of its effect differs from
# a common factor on the depths, as along one flat wall, it is indistinguishable from the scale and is held constant.
MIN_SHAPE_FRACTION = 0.1
HOLDING_INFORMATION = 1e8
CALIBRATION = slice(-OFFSET_TERM_COUNT - 1, None)  # of the parameters


class WindowUpdate(NamedTuple):
    odom_from_bodies: Array  # (K, 4, 4)
    landmarks: Array  # (S,) indices of the adjusted landmarks
    inverse_depths: Array  # (S,)
    sigmas: Array  # (S,) given the poses
    calibration: Array
    calibration_information: Array  # from these observations alone
    cost_change: float  # of the robust loss and the priors

    @property
    def is_valid(self) -> bool:
        """True if it is finite, and has not increased the cost."""
        return self.cost_change <= 0 and all(np.isfinite(values).all() for values in self)


def optimise_window(local_map: LocalMap, is_free: Array) -> WindowUpdate:
    """Return the result of a few robust Gauss-Newton steps, in which the keyframes that are `is_free` (K,) move.

    A sample of the landmarks with several observations determines the poses and the calibration. All then follow.
    """
    landmarks, observations = local_map.landmarks, local_map.observations
    prior, prior_information = local_map.calibration.parameters, local_map.calibration.information
    redundant, single = _select_landmarks(landmarks, observations, is_free)
    is_sampled = np.zeros(len(redundant), bool)
    sample_size = min(len(redundant), MAX_METRIC_SAMPLE_SIZE if local_map.is_metric else MAX_SAMPLE_SIZE)
    is_sampled[np.linspace(0, len(redundant) - 1, sample_size).astype(int)] = True
    sample = redundant[is_sampled]
    prior_depths = landmarks["inverse_depth"][sample]
    poses = local_map.keyframe_table["odom_from_body"].copy()
    columns = np.where(is_free, 6 * np.cumsum(is_free) - 6, -1)
    prior_sigma = UNKNOWN_DEPTH_SIGMA * local_map.scene_inverse_depth
    window = Window(
        build_views(local_map, poses, columns), landmarks, observations, sample, prior_depths, prior_sigma, prior
    )
    held = _project_onto_unobservable_offsets(local_map, sample)
    calibration_information = prior_information + HOLDING_INFORMATION * held
    size = 6 * int(is_free.sum()) + len(prior) + 1

    for step_index in range(STEP_COUNT):
        residuals, scales = compute_residuals(window)
        if step_index == 0:
            initial_residuals = residuals
        system, schur_rows, roots = build_window_equations(window, residuals, scales, size)
        system -= schur_rows.T @ schur_rows
        hessian, gradient = system[:-1, :-1], system[:-1, -1]
        hessian += np.diag(DAMPING * hessian.diagonal() + 1e-9)
        hessian[CALIBRATION, CALIBRATION] += calibration_information
        gradient[CALIBRATION] += calibration_information @ (window.calibration - prior)
        step = np.linalg.solve(hessian, -gradient)
        apply_pose_step(poses, columns, step)
        window = window._replace(
            views=build_views(local_map, poses, columns),
            inverse_depths=np.maximum(0, window.inverse_depths - schur_rows @ np.append(step, 1) / roots),
            calibration=window.calibration + step[CALIBRATION],
        )

    # A depth that depends on its host's measurement alone follows the disparity offset, however far that has moved.
    by_host = observations.take(landmarks["first_observation"][single])
    measured = by_host["inverse_depth"] + by_host["offset_jacobian"] @ window.calibration[:-1]
    single_depths = np.where(by_host["inverse_depth_sigma"] < np.inf, measured, landmarks["inverse_depth"][single])
    indices = np.concatenate([sample, redundant[~is_sampled], single])
    depths = np.concatenate([window.inverse_depths, landmarks["inverse_depth"][redundant[~is_sampled]], single_depths])
    full_window = window._replace(indices=indices, inverse_depths=depths)
    residuals, final_scales = compute_residuals(full_window)
    _, gradients, roots = build_window_equations(full_window, residuals, final_scales, 1)

    change = window.calibration - prior
    prior_cost = (
        np.sum(((window.inverse_depths - prior_depths) / prior_sigma) ** 2) + change @ prior_information @ change
    )
    final_cost = _compute_robust_cost(residuals[:, : initial_residuals.shape[1]], scales) + prior_cost
    marginal_information = np.linalg.inv(np.linalg.inv(hessian)[CALIBRATION, CALIBRATION]) - calibration_information
    observable = np.eye(len(held)) - held
    return WindowUpdate(
        poses,
        indices,
        np.maximum(0, depths - gradients[:, 0] / roots),
        1 / roots,
        window.calibration,
        observable @ marginal_information @ observable,
        float(final_cost - _compute_robust_cost(initial_residuals, scales)),
    )


def build_views(local_map: LocalMap, odom_from_bodies: Array, columns: Array) -> Array:
    """Return the rows (K,) of `VIEW` for the keyframes at `odom_from_bodies` (K, 4, 4)."""
    views = np.empty(len(columns), VIEW)
    views["odom_from_camera"] = poses = odom_from_bodies @ local_map.body_from_cameras
    views["lever"] = poses[:, :3, 3] - odom_from_bodies[:, :3, 3]
    views["linear_velocity"] = local_map.keyframe_table["linear_velocity"]
    views["angular_velocity"] = (poses[:, :3, :3] @ local_map.keyframe_table["angular_velocity"][:, :, None])[:, :, 0]
    views["column"] = columns
    return views


@kernel
def apply_pose_step(poses: Double3D, columns: Int1D, step: Double1D) -> None:
    """Move each of `poses` (K, 4, 4) by the six values of `step` from its entry of `columns` (K,), if not -1."""
    for k in range(len(columns)):
        if columns[k] >= 0:
            for a in range(3):
                poses[k, a, 3] += step[columns[k] + a]
            rotate_in_place(poses[k], load_vector(step[columns[k] + 3 :]))


@kernel
def _select_landmarks(landmarks: LandmarkTable, observations: ObservationTable, is_free: Bool1D) -> tuple[Array, Array]:
    """Return the indices of the landmarks with several observations, one by a free keyframe, and of the new ones."""
    redundant, single = np.empty(len(landmarks), np.int64), np.empty(len(landmarks), np.int64)
    redundant_count = single_count = 0
    for i in range(len(landmarks)):
        landmark = landmarks[i]
        if math.isnan(landmark.ray[0]):
            continue
        if landmark.observation_count == 1:
            single[single_count] = i
            single_count += landmark.host == len(is_free) - 1
            continue
        for j in range(landmark.first_observation, landmark.first_observation + landmark.observation_count):
            if is_free[observations[j].keyframe]:
                redundant[redundant_count] = i
                redundant_count += 1
                break
    return redundant[:redundant_count], single[:single_count]


def _project_onto_unobservable_offsets(local_map: LocalMap, indices: Array) -> Array:
    """Return the projection of the calibration onto the offset terms that act as a change of scale, or zero."""
    projection = np.zeros((OFFSET_TERM_COUNT + 1,) * 2)
    counts, starts = (local_map.landmarks[column][indices] for column in ("observation_count", "first_observation"))
    rows = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    measured = local_map.observations.take(rows[local_map.observations["offset_jacobian"][rows, 0] != 0])
    if len(measured) >= OFFSET_TERM_COUNT:
        inverse_depths, jacobians = measured["inverse_depth"], measured["offset_jacobian"].copy()
        direction = np.linalg.lstsq(jacobians.T @ jacobians, inverse_depths @ jacobians, rcond=None)[0]
        effects = jacobians @ direction
        if np.mean(abs(inverse_depths - effects)) < MIN_SHAPE_FRACTION * np.mean(abs(effects)):
            projection[:-1, :-1] = np.outer(direction, direction) / (direction @ direction)
    return projection


def _compute_robust_cost(residuals: Array, scales: tuple[float, float]) -> float:
    """Return the Geman-McClure loss of `residuals` (3, O), at the residual `scales` of bearings and of depths."""
    squares = residuals**2
    chi2 = np.concatenate([(squares[0] + squares[1]) / scales[0] ** 2, squares[2] / scales[1] ** 2])
    return float(np.fmax(0, chi2 / (1 + chi2 / CUTOFF_SIGMAS**2)).sum())  # An absent residual is NaN.
