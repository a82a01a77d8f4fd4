"""Model selection for two views: a rotation with a translation, a rotation alone, or nothing that can be trusted."""

import math
from dataclasses import dataclass, replace

import numpy as np

from xfeat_ros.estimation.correspondences import Correspondences, index_correspondences
from xfeat_ros.estimation.essential import EssentialModel
from xfeat_ros.estimation.essential_search import find_essential_models
from xfeat_ros.estimation.least_squares import CUTOFF_SIGMAS, invert_information
from xfeat_ros.estimation.planar_ambiguity import PlaneHypothesis, select_plane, update_planes
from xfeat_ros.estimation.rotation_only import RotationModel, fit_rotation
from xfeat_ros.geometry.covariance import build_rotation_only_covariance, compute_rotation_sigma
from xfeat_ros.geometry.se3 import build_cross_matrix, compute_rotation_angle, to_rotation_vector
from xfeat_ros.utils.arrays import Array, replace_rows

# What a motion needs to be reported at all.
MIN_INLIERS = 15
MIN_INLIER_FRACTION_WITHOUT_CORNERS = 0.45  # Among matches with few corners, a large minority can agree by chance.
MAX_RESIDUAL_SCALE = 4.0  # Residuals this many times as large as stated mean that the model is wrong.
MAX_ROTATION_SIGMA_RAD = math.radians(2)
MAX_INLIER_ERROR_PX = 2.5  # An imprecise match may fit within its covariance, and yet be of no use to a back end.

# The translation is observable if most matches have parallax, a rotation alone fits this many times worse, and the
# direction is known.
MIN_PARALLAX_PX = 0.3
MIN_RESIDUAL_RATIO = 1.7
MAX_DIRECTION_SIGMA_RAD = math.radians(10)

# The errors of neighbouring matches are not independent, least of all on edges and bare surfaces.
SIGMA_INFLATION = 2.0
CALIBRATION_FRACTION = 0.005  # No calibration is exact: this fraction of the image's motion may be its error.
# A rotation absorbs sideways translation: this much for each unit left visible as parallax.
ABSORBED_PER_PARALLAX = 3.0


@dataclass(frozen=True)
class TwoViewMotion:
    """The current camera in the keyframe's optical frame, from M matches."""

    rotation: Array  # (3, 3)
    direction: Array | None  # (3,) unit; None if the translation is not observable
    covariance: Array  # (6, 6) x, y, z, then rotations about them
    inliers: Array  # (M,) bool
    errors_px: Array  # (M,)
    inverse_depths: Array  # (M,) from the keyframe, in baselines; NaN where unknown
    parallax_px: float
    planes: tuple[PlaneHypothesis, ...]  # the one or two orientations of the scene, if it is flat
    rotation_sigma_rad: float  # about the least certain axis, leaving out a planar ambiguity that may yet be resolved


def estimate_two_view_motion(
    correspondences: Correspondences, planes: tuple[PlaneHypothesis, ...] = ()
) -> TwoViewMotion | None:
    """Return the motion of the current camera, or None if too few `correspondences` agree on one.

    `planes` are the hypotheses from this keyframe's earlier frames.
    """
    usable = correspondences.rows["sigma_px"] < math.inf
    if usable.sum() < MIN_INLIERS:
        return None
    if not usable.all():
        correspondences = index_correspondences(correspondences.rows[usable], correspondences.pixel_rad)
    rotation = fit_rotation(correspondences)
    models = find_essential_models(correspondences, rotation) if rotation.parallax_px > MIN_PARALLAX_PX else []
    if models and rotation.residual_scale > MIN_RESIDUAL_RATIO * models[0].residual_scale:
        motion = _build_essential_motion(correspondences, models, rotation.parallax_px, planes)
        scale = models[0].residual_scale
    else:
        motion, scale = _build_rotation_motion(correspondences, rotation, planes), rotation.residual_scale
    min_fraction = MIN_INLIER_FRACTION_WITHOUT_CORNERS if correspondences.covariance_inflation > 1 else 0
    min_inlier_count = max(MIN_INLIERS, min_fraction * len(correspondences.rows))
    if (
        motion.inliers.sum() < min_inlier_count
        or scale > MAX_RESIDUAL_SCALE
        or motion.rotation_sigma_rad > MAX_ROTATION_SIGMA_RAD
    ):
        return None
    unknown = np.full(len(usable), np.nan)
    return replace(
        motion,
        inliers=replace_rows(usable, usable, motion.inliers),
        errors_px=replace_rows(unknown, usable, motion.errors_px),
        inverse_depths=replace_rows(unknown, usable, motion.inverse_depths),
    )


def _build_essential_motion(
    correspondences: Correspondences,
    models: list[EssentialModel],
    parallax_px: float,
    earlier: tuple[PlaneHypothesis, ...],
) -> TwoViewMotion:
    planes = update_planes(correspondences.rows, models, earlier)
    index, is_resolved = select_plane(planes) if len(models) > 1 else (0, True)
    model, other = models[index], models[-1 - index]
    along = np.outer(model.direction, model.direction)

    parallax_rad = parallax_px * correspondences.pixel_rad
    bias_rad = CALIBRATION_FRACTION * (compute_rotation_angle(model.rotation) + parallax_rad)
    sigma_factor = SIGMA_INFLATION * max(1.0, model.residual_scale)
    covariance = correspondences.covariance_inflation * sigma_factor**2 * model.covariance
    covariance[:3, :3] += (bias_rad / parallax_rad) ** 2 / 2 * (np.eye(3) - along)
    covariance[3:, 3:] += bias_rad**2 * np.eye(3)
    sigma_rad = compute_rotation_sigma(covariance)
    # The two planar solutions coincide for a translation along the normal, and their planes cannot tell them apart.
    if not is_resolved or math.dist(other.direction, model.direction) < MAX_DIRECTION_SIGMA_RAD:
        to_other = np.r_[other.direction - model.direction, to_rotation_vector(other.rotation @ model.rotation.T)]
        covariance += np.outer(to_other, to_other)
        if correspondences.covariance_inflation > 1:  # Further views will not tell the two apart either.
            sigma_rad = compute_rotation_sigma(covariance)

    errors_px = _compute_epipolar_errors_px(correspondences, model)
    inliers = _find_inliers(model, errors_px)
    if covariance[:3, :3].trace() > MAX_DIRECTION_SIGMA_RAD**2:
        covariance = build_rotation_only_covariance(covariance[3:, 3:])
        unknown = np.full(len(correspondences.rows), np.nan)
        return TwoViewMotion(
            model.rotation, None, covariance, inliers, errors_px, unknown, parallax_px, planes, sigma_rad
        )
    covariance[:3, :3] += along  # One camera does not see the length.
    depths = np.where(inliers, model.inverse_depths, np.nan)
    return TwoViewMotion(
        model.rotation, model.direction, covariance, inliers, errors_px, depths, parallax_px, planes, sigma_rad
    )


def _build_rotation_motion(
    correspondences: Correspondences, model: RotationModel, planes: tuple[PlaneHypothesis, ...]
) -> TwoViewMotion:
    absorbed_rad = ABSORBED_PER_PARALLAX * model.parallax_px * correspondences.pixel_rad
    variance_factor = correspondences.covariance_inflation * (SIGMA_INFLATION * model.residual_scale) ** 2
    covariance = variance_factor * invert_information(model.system)
    covariance += (absorbed_rad**2 + (CALIBRATION_FRACTION * compute_rotation_angle(model.rotation)) ** 2) * np.eye(3)
    covariance = build_rotation_only_covariance(covariance)
    return TwoViewMotion(
        model.rotation,
        None,
        covariance,
        _find_inliers(model, model.parallaxes_px),
        model.parallaxes_px,
        np.full(len(correspondences.rows), np.nan),
        model.parallax_px,
        tuple(replace(plane, rotation=model.rotation) for plane in planes),
        compute_rotation_sigma(covariance),
    )


def _find_inliers(model: RotationModel | EssentialModel, errors_px: Array) -> Array:
    return (model.chi2 < (CUTOFF_SIGMAS * model.residual_scale) ** 2) & (errors_px < MAX_INLIER_ERROR_PX)


def _compute_epipolar_errors_px(correspondences: Correspondences, model: EssentialModel) -> Array:
    normals = correspondences.rows["ray"] @ build_cross_matrix(-model.direction) @ model.rotation
    lengths = np.sqrt(np.einsum("ij,ij->i", normals, normals)) + 1e-15
    errors: Array = np.abs(np.einsum("ij,ij->i", correspondences.rows["bearing"], normals)) / (
        lengths * correspondences.pixel_rad
    )
    return errors
