"""The planar ambiguity: two views of a plane fit two motions equally well, each with its own normal for the plane.

More views tell the two apart. The true normal stays the same, while the other follows the direction of translation.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from xfeat_ros.estimation.essential import EssentialModel, refine_essential
from xfeat_ros.estimation.least_squares import CUTOFF_SIGMAS, invert_information, solve_normal_equations
from xfeat_ros.geometry.linear_algebra import Vector, add_scaled, compute_norm, dot, load_vector
from xfeat_ros.geometry.se3 import compute_rotation_angle
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.jit import subroutine

# A solution is ruled out when its chi2 is this many times the other's, plus a margin.
DECISIVE_RATIO = 3.0
DECISIVE_MARGIN = 12.0
# Until the views decide, the smaller rotation is likelier. It is no proof: orbiting a point looks like going straight.
ROTATION_PRIOR_CHI2 = 3.0
MAX_RELIEF = 0.03  # of a plane, as a fraction of the inverse depths


@dataclass(frozen=True)
class PlaneHypothesis:
    """The orientation of the scene's best-fitting plane, if one of the two motions is the true one."""

    normal: Array  # (3,) unit, in the keyframe, pointing away from it
    sigma_rad: float
    rotation: Array  # (3, 3) keyframe from the latest camera
    chi2: float = 0.0  # of the normal's changes from frame to frame

    def move_to_latest_camera(self) -> "PlaneHypothesis":
        """Return this hypothesis with the latest camera as its keyframe."""
        return PlaneHypothesis(self.rotation.T @ self.normal, self.sigma_rad, np.eye(3), self.chi2)


def find_other_planar_solution(rows: Array, model: EssentialModel) -> EssentialModel | None:
    """Return the refined second motion that would fit `rows` if the scene were flat, or None if there is none."""
    homography = model.rotation.T @ (np.eye(3) - np.outer(model.direction, _fit_plane(rows, model)))
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    motions = [(r.T.copy(), -r.T @ t.ravel()) for r, t in zip(rotations, translations, strict=True)]
    motions = [(r, t) for r, t in motions if np.isfinite(r).all() and np.linalg.norm(t) > 0]
    if not motions:
        return None
    return refine_essential(rows, *max(motions, key=lambda motion: float(np.linalg.norm(motion[0] - model.rotation))))


def update_planes(
    rows: Array, models: list[EssentialModel], earlier: tuple[PlaneHypothesis, ...]
) -> tuple[PlaneHypothesis, ...]:
    """Return the plane of each of one or two `models`, fused with the `earlier` hypothesis that it agrees with best."""
    planes = []
    for model, other in zip(models, reversed(models), strict=True):
        vector = _fit_plane(rows, model)
        # A plane's normal lies nearly along the other solution's translation, and is as uncertain.
        sigma_rad = other.direction_sigma_rad + 1e-9
        plane = PlaneHypothesis(vector / (math.hypot(*vector) + 1e-300), sigma_rad, model.rotation)
        if earlier and len(models) > 1:
            plane = min((_fuse_planes(plane, prior) for prior in earlier), key=lambda fused: fused.chi2)
        planes.append(plane)
    return tuple(planes)


def select_plane(planes: tuple[PlaneHypothesis, ...]) -> tuple[int, bool]:
    """Return the index of the more likely of two `planes`, and whether the other is ruled out."""
    chi2 = np.array([plane.chi2 for plane in planes])
    angles_rad = np.array([compute_rotation_angle(plane.rotation) for plane in planes])
    index = int(np.argmin(chi2 + ROTATION_PRIOR_CHI2 * angles_rad / (angles_rad.sum() + 1e-300)))
    return index, bool(chi2[1 - index] > DECISIVE_RATIO * chi2[index] + DECISIVE_MARGIN)


@subroutine
def compute_head_on_variances(
    rows: Array, inliers: Array, translation: Vector, max_angle_rad: float
) -> tuple[float, float]:
    """Return the variances of position and angle that cover the other solution, if the camera moves towards a plane.

    The two solutions swap the plane's normal and the direction of `translation`. When those are within `max_angle_rad`,
    no view distinguishes them, and the depths of the `inliers` may be the wrong solution's. Otherwise both are zero.
    """
    system = np.zeros((3, 4))
    for i in range(len(rows)):
        if inliers[i] and rows[i].has_depth:
            for a in range(3):
                system[a, 3] -= rows[i].ray[a] * rows[i].inverse_depth
                for b in range(3):
                    system[a, b] += rows[i].ray[a] * rows[i].ray[b]
    plane = load_vector(solve_normal_equations(system)[0])
    length = compute_norm(translation)
    error = add_scaled(translation, plane, -math.copysign(length / compute_norm(plane), dot(plane, translation)))
    if not compute_norm(error) < max_angle_rad * length:
        return 0.0, 0.0
    excess_relief = 0.0
    for i in range(len(rows)):
        if inliers[i] and rows[i].has_depth:
            inverse_depth = rows[i].inverse_depth
            excess_relief += abs(inverse_depth - dot(load_vector(rows[i].ray), plane)) - MAX_RELIEF * inverse_depth
    # Isotropic, since `error` comes from the points of a possibly wrong solution: its direction is uncertain.
    variance = dot(error, error) if excess_relief < 0 else 0.0
    return variance, variance * dot(plane, plane)


def _fuse_planes(plane: PlaneHypothesis, earlier: PlaneHypothesis) -> PlaneHypothesis:
    variance = plane.sigma_rad**2 + earlier.sigma_rad**2
    chi2 = math.dist(plane.normal, earlier.normal) ** 2 / variance
    gain = plane.sigma_rad**2 / variance
    normal = plane.normal + gain * (earlier.normal - plane.normal)
    # All views share the keyframe's errors, so their mean is no more precise than the better one.
    sigma_rad = min(plane.sigma_rad, earlier.sigma_rad)
    return PlaneHypothesis(normal, sigma_rad, plane.rotation, earlier.chi2 + chi2)


def _fit_plane(rows: Array, model: EssentialModel) -> Array:
    """Return the plane's normal over its distance (3,). A point's inverse depth is the product of this and its ray."""
    off_axis = 1 - (rows["ray"] @ model.direction) ** 2  # Depth cannot be seen at the epipole.
    inliers = model.chi2 < (CUTOFF_SIGMAS * model.residual_scale) ** 2
    weighted = rows["ray"].T * (off_axis * inliers / rows["sigma_px"] ** 2)
    vector: Array = invert_information(weighted @ rows["ray"]) @ (weighted @ model.inverse_depths)
    return vector
