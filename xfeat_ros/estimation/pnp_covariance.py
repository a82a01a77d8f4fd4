"""The covariance of a PnP pose: the error that its residuals show, and the biases that a fit absorbs."""

import math
from typing import NamedTuple

import numpy as np

from xfeat_ros.estimation.correspondences import Correspondences
from xfeat_ros.estimation.planar_ambiguity import compute_head_on_variances
from xfeat_ros.estimation.pnp import PnpFit
from xfeat_ros.estimation.rotation_only import compute_median_parallax
from xfeat_ros.estimation.two_view import MAX_DIRECTION_SIGMA_RAD
from xfeat_ros.geometry.covariance import compute_rotation_sigma
from xfeat_ros.geometry.linear_algebra import (
    add_scaled,
    compute_norm,
    compute_trace,
    invert_matrix,
    load_translation,
    load_vector,
)
from xfeat_ros.geometry.se3 import compute_rotation_angle
from xfeat_ros.utils.arrays import Array, Double1D
from xfeat_ros.utils.jit import kernel, subroutine

# Chosen so that 95% of the errors on rendered scenes lie inside the 95% bound.
SIGMA_INFLATION = 1.8
MIN_SIGMA_FACTOR = 0.35
MIN_BIAS_FRACTION = 0.0003  # of the motion: patches on slanted surfaces are all slightly biased
# A perfect calibration leaves this sigma factor. Each unit more means that this fraction of the motion may be bias.
IDEAL_SIGMA_FACTOR = 0.5
BIAS_FRACTION_PER_SIGMA_FACTOR = 0.03
MAX_SPURIOUS_FRACTION = 0.8  # of the information. At one, the attenuation would be unbounded.
SKEW_FRACTION = 0.3  # of an error in the readout rotation, which the pose absorbs
MAX_UNDETECTED_READOUT_ROTATION = 20  # relative to the residuals, which a larger one would have increased


class ErrorSources(NamedTuple):
    """The uncertainties of the map and of the calibration, which the residuals of one frame do not show."""

    is_metric: bool
    scene_inverse_depth: float
    offset_sigma: float  # of the error that all inverse depths share, from a stereo rig's disparity offset
    scale_sigma: float  # relative
    readout_s: float
    readout_sigma_s: float
    keyframe_angular_velocity: Double1D
    predicted_angular_velocity: Double1D


@subroutine
def compute_bias_fraction(variance_factor: float) -> float:
    """Return the fraction of the motion that may be bias, as from a calibration's errors."""
    return MIN_BIAS_FRACTION + BIAS_FRACTION_PER_SIGMA_FACTOR * max(
        0.0, math.sqrt(variance_factor) - IDEAL_SIGMA_FACTOR
    )


@subroutine
def _compute_readout_sigma(correspondences: Correspondences, fit: PnpFit, sources: ErrorSources) -> float:
    """Return the uncertainty in radians of the readout rotation, from the readout time and the angular velocity."""
    velocity = load_vector(fit.angular_velocity)
    residual_rad = fit.residual_scale * correspondences.median_sigma_px * correspondences.pixel_rad
    keyframe_difference = compute_norm(add_scaled(velocity, load_vector(sources.keyframe_angular_velocity), -1.0))
    by_time_rad = min(sources.readout_sigma_s * keyframe_difference, MAX_UNDETECTED_READOUT_ROTATION * residual_rad)
    prediction_error = compute_norm(add_scaled(velocity, load_vector(sources.predicted_angular_velocity), -1.0))
    return math.hypot(by_time_rad, sources.readout_s * prediction_error)


@subroutine
def _compute_attenuated_covariance(fit: PnpFit, variance_factor: float) -> Array:
    """Return `variance_factor` times the fit's covariance (6, 6), widened for the attenuation bias.

    Noise in the depths resembles relief, so it seems to separate translation from rotation, and shrinks the former, as
    in any regression with errors in its variables. It matters if the true relief is slight.
    """
    fractions = np.zeros((6, 6))
    for a in range(6):
        for b in range(3):
            for k in range(3):
                fractions[a, b] -= fit.covariance[a, k] * fit.spurious_information[k, b]
    divisor = max(1.0, -compute_trace(fractions, 0, 3) / MAX_SPURIOUS_FRACTION)
    gain = invert_matrix(fractions, divisor)
    bias = np.zeros(6)
    for a in range(6):
        for b in range(3):
            bias[a] += (divisor * gain[a, b] - (a == b)) * fit.pose[b, 3]
    covariance = np.empty((6, 6))
    for a in range(6):
        for b in range(6):
            total = 0.0
            for j in range(6):
                for k in range(6):
                    total += gain[a, j] * fit.covariance[j, k] * gain[b, k]
            covariance[a, b] = variance_factor * divisor**2 * total + bias[a] * bias[b]
    return covariance


@kernel
def compute_pnp_covariance(
    correspondences: Correspondences, fit: PnpFit, sources: ErrorSources
) -> tuple[Array, float, float, bool]:
    """Return (covariance (6, 6), parallax_rad, rotation_sigma_rad, whether the translation's direction is known)."""
    translation = load_translation(fit.pose)
    length = compute_norm(translation)
    parallax_rad = compute_median_parallax(correspondences, fit.inliers, fit.pose)
    sigma_factor = math.sqrt(fit.variance_factor)
    inflation = correspondences.covariance_inflation
    variance_factor = inflation * (SIGMA_INFLATION * max(MIN_SIGMA_FACTOR, sigma_factor)) ** 2
    covariance = _compute_attenuated_covariance(fit, variance_factor)

    bias_fraction = compute_bias_fraction(fit.variance_factor)
    skew_rad = SKEW_FRACTION * _compute_readout_sigma(correspondences, fit, sources)
    length_variance = (bias_fraction**2 + sources.scale_sigma**2) * length**2
    length_variance += (skew_rad / sources.scene_inverse_depth) ** 2
    angle_variance = (bias_fraction * (compute_rotation_angle(fit.pose) + parallax_rad)) ** 2 + skew_rad**2
    angle_variance += (sources.offset_sigma * length) ** 2 + (sources.scale_sigma * parallax_rad) ** 2
    if not sources.is_metric:
        variances = compute_head_on_variances(correspondences.rows, fit.inliers, translation, MAX_DIRECTION_SIGMA_RAD)
        length_variance += variances[0]
        angle_variance += variances[1]
    for a in range(3):
        covariance[a, a] += length_variance
        covariance[3 + a, 3 + a] += angle_variance
        for b in range(3):  # An offset stretches the translation, and resembles a rotation about any other axis.
            offset_variance = sources.offset_sigma**2 * translation[a] * translation[b]
            covariance[a, b] += offset_variance / sources.scene_inverse_depth**2
            covariance[3 + a, 3 + b] -= offset_variance
    for a in range(6):
        for b in range(6):
            covariance[a, b] += inflation * fit.measured_covariance[a, b]
    has_direction = compute_trace(covariance, 0, 3) < (MAX_DIRECTION_SIGMA_RAD * length) ** 2
    return covariance, parallax_rad, compute_rotation_sigma(covariance), has_direction
