"""Lens models: conversion between rays and pixels. Results are NaN outside a model's valid range.

Every model but the fisheye is a case of one (Usenko et al., 2018). A unit ray is shifted along z by xi. Its z then
becomes alpha d + (1 - alpha) z, where d^2 = beta (x^2 + y^2) + z^2. A pinhole with OpenCV's distortion projects the
result.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from xfeat_ros.geometry.linear_algebra import (
    Vector,
    add_scaled,
    cross,
    load_matrix,
    load_vector,
    multiply_vector,
    normalise_vector,
    scale_vector,
    store_vector,
)
from xfeat_ros.utils.arrays import Array, Double2D, Row, define_table
from xfeat_ros.utils.jit import kernel, subroutine

PINHOLE_COEFFICIENT_COUNT = 14
NEWTON_STEPS = 20
NEWTON_TOLERANCE = 1e-11
DERIVATIVE_STEP_RAD = 1e-6

LENS = define_table(
    is_fisheye=bool,
    is_sphere=bool,  # xi or alpha is not zero
    is_distorted=bool,
    xi=float,
    alpha=float,
    beta=float,
    distortion=(float, (PINHOLE_COEFFICIENT_COUNT,)),
    pixel_from_point=(float, (3, 3)),  # homography of distorted normalised points: the sensor's tilt, and then K
    point_from_pixel=(float, (3, 3)),
    height=int,
    focal_px=float,
)
Lens = Annotated[Row, LENS, 0]


class LensParameters(NamedTuple):
    distortion: Array  # the first coefficients, in OpenCV's order
    xi: float = 0.0
    alpha: float = 0.0
    beta: float = 1.0


class LensModel(NamedTuple):
    coefficient_count: int  # the maximum; omitted coefficients are zero
    get_parameters: Callable[[Array], LensParameters]  # from the coefficients


_PINHOLE = LensModel(PINHOLE_COEFFICIENT_COUNT, LensParameters)
LENS_MODELS = {
    "plumb_bob": _PINHOLE,
    "rational_polynomial": _PINHOLE,
    "equidistant": LensModel(4, LensParameters),
    "omni": LensModel(5, lambda d: LensParameters(d[1:], xi=d[0])),
    "double_sphere": LensModel(2, lambda d: LensParameters(d[:0], xi=d[0], alpha=d[1])),
    "eucm": LensModel(2, lambda d: LensParameters(d[:0], alpha=d[0], beta=d[1])),
}


def build_lens(model: str, camera_matrix: Array, coefficients: Array, height: int, focal_px: float) -> Row:
    """Return the row of `LENS` for a key of `LENS_MODELS`, with its `camera_matrix` (3, 3) and its `coefficients`."""
    lens = np.zeros(1, LENS)[0]
    distortion, lens["xi"], lens["alpha"], lens["beta"] = LENS_MODELS[model].get_parameters(coefficients)
    lens["distortion"][: len(distortion)] = distortion
    lens["is_fisheye"] = model == "equidistant"
    lens["is_sphere"] = lens["xi"] != 0 or lens["alpha"] != 0
    lens["is_distorted"] = distortion.any()
    (cos_x, cos_y), (sin_x, sin_y) = np.cos(lens["distortion"][12:]), np.sin(lens["distortion"][12:])
    tilt = [[cos_x, 0, 0], [-sin_x * sin_y, cos_y, 0], [sin_y, -cos_y * sin_x, cos_y * cos_x]]
    lens["pixel_from_point"] = camera_matrix @ tilt
    lens["point_from_pixel"] = np.linalg.inv(lens["pixel_from_point"])
    lens["height"] = height
    lens["focal_px"] = focal_px
    return lens


@subroutine
def _distort_point(x: float, y: float, d: Array) -> tuple[float, float, float, float, float, float, bool]:
    """Return (distorted x, distorted y, Jacobian entries xx, xy, yx, yy, is_valid) for OpenCV's coefficients `d`.

    `is_valid` is False beyond the radius at which the distortion polynomial stops being monotonic.
    """
    k1, k2, p1, p2, k3, k4, k5, k6 = d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]
    r2 = x * x + y * y
    denominator = 1 + r2 * (k4 + r2 * (k5 + r2 * k6))
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / denominator
    slope = 2 * (k1 + r2 * (2 * k2 + 3 * r2 * k3) - radial * (k4 + r2 * (2 * k5 + 3 * r2 * k6))) / denominator
    xx = radial + slope * x * x + 2 * p1 * y + 6 * p2 * x
    yy = radial + slope * y * y + 2 * p2 * x + 6 * p1 * y
    xy = slope * x * y + 2 * p1 * x + 2 * p2 * y
    new_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    new_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    new_x, new_y = new_x + r2 * (d[8] + r2 * d[9]), new_y + r2 * (d[10] + r2 * d[11])  # a thin prism
    prism_x, prism_y = 2 * (d[8] + 2 * r2 * d[9]), 2 * (d[10] + 2 * r2 * d[11])
    xx, xy, yx, yy = xx + prism_x * x, xy + prism_x * y, xy + prism_y * x, yy + prism_y * y
    return new_x, new_y, xx, xy, yx, yy, xx * yy > xy * yx and radial > 0


@subroutine
def _compute_fisheye_radius(angle: float, d: Array) -> tuple[float, float]:
    """Return the distorted radius of a ray at `angle` radians from the optical axis, and its derivative by `angle`."""
    a2 = angle * angle
    radius = angle * (1 + a2 * (d[0] + a2 * (d[1] + a2 * (d[2] + a2 * d[3]))))
    return radius, 1 + a2 * (3 * d[0] + a2 * (5 * d[1] + a2 * (7 * d[2] + a2 * 9 * d[3])))


@subroutine
def _apply_homography(homography: Array, x: float, y: float) -> tuple[float, float]:
    new_x, new_y, weight = multiply_vector(load_matrix(homography), (x, y, 1.0))
    return new_x / weight, new_y / weight


@subroutine
def project_ray(lens: Row, ray: Vector) -> tuple[float, float]:
    """Return the pixel of `ray`, which may have any length."""
    x, y, z = ray
    if lens.is_fisheye:
        axis_distance = max(math.sqrt(x * x + y * y), 1e-150)
        radius, slope = _compute_fisheye_radius(math.atan2(axis_distance, z), lens.distortion)
        x, y, is_valid = x * radius / axis_distance, y * radius / axis_distance, slope > 0
    else:
        is_valid = True
        if lens.is_sphere:
            x, y, unit_z = normalise_vector(ray)
            z = unit_z + lens.xi
            distance = math.sqrt(lens.beta * (x * x + y * y) + z * z)
            is_valid = 1 + lens.xi * unit_z > 0 and lens.alpha * z + (1 - lens.alpha) * distance > 0
            z = lens.alpha * distance + (1 - lens.alpha) * z
        x, y, is_valid = x / z, y / z, is_valid and z > 0
        if lens.is_distorted:
            x, y, _, _, _, _, is_monotonic = _distort_point(x, y, lens.distortion)
            is_valid &= is_monotonic
    return _apply_homography(lens.pixel_from_point, x, y) if is_valid else (math.nan, math.nan)


@subroutine
def _undistort_point(distorted_x: float, distorted_y: float, coefficients: Array) -> tuple[float, float]:
    """Invert `_distort_point` by Newton's method. OpenCV's fixed-point steps leave pixels of error in a wide lens."""
    x, y = distorted_x, distorted_y
    for _ in range(NEWTON_STEPS):
        new_x, new_y, xx, xy, yx, yy, is_monotonic = _distort_point(x, y, coefficients)
        error_x, error_y = new_x - distorted_x, new_y - distorted_y
        determinant = xx * yy - xy * yx
        x -= (yy * error_x - xy * error_y) / determinant
        y -= (xx * error_y - yx * error_x) / determinant
        if error_x**2 + error_y**2 < NEWTON_TOLERANCE / 100:  # The step has about squared the error.
            return (x, y) if is_monotonic else (math.nan, math.nan)
    return math.nan, math.nan


@subroutine
def _unproject_fisheye_point(x: float, y: float, coefficients: Array) -> Vector:
    """Return the unit ray of a distorted point, by Newton's method on its angle, which may exceed 90 degrees."""
    angle = radius = max(math.sqrt(x * x + y * y), 1e-12)
    for _ in range(NEWTON_STEPS):
        predicted_radius, slope = _compute_fisheye_radius(angle, coefficients)
        if abs(predicted_radius - radius) < NEWTON_TOLERANCE:
            if slope > 0 and 0 < angle < math.pi:
                return x * math.sin(angle) / radius, y * math.sin(angle) / radius, math.cos(angle)
            break
        angle -= (predicted_radius - radius) / slope
    return math.nan, math.nan, math.nan


@subroutine
def unproject_pixel(lens: Row, pixel_x: float, pixel_y: float) -> Vector:
    """Return the unit ray through a pixel."""
    x, y = _apply_homography(lens.point_from_pixel, pixel_x, pixel_y)
    if lens.is_fisheye:
        return _unproject_fisheye_point(x, y, lens.distortion)
    if lens.is_distorted:
        x, y = _undistort_point(x, y, lens.distortion)
    if not lens.is_sphere:
        return normalise_vector((x, y, 1.0))
    xi, alpha, radius_squared = lens.xi, lens.alpha, lens.beta * (x * x + y * y)
    z = (1 - alpha**2 * radius_squared) / (alpha * math.sqrt(1 - (2 * alpha - 1) * radius_squared) + 1 - alpha)
    x, y, z = normalise_vector((x, y, z))
    length = xi * z + math.sqrt(1 - xi**2 * (1 - z * z))
    return length * x, length * y, length * z - xi


@subroutine
def differentiate_ray(lens: Row, ray: Vector, pixel_x: float, pixel_y: float) -> tuple[Vector, Vector]:
    """Return the derivatives of the unit `ray` of a pixel by `pixel_x` and by `pixel_y`.

    They come from inverting finite differences of the projection, which needs no iteration.
    """
    first = cross(ray, (1.0, 0.0, 0.0) if abs(ray[0]) < abs(ray[1]) else (0.0, 1.0, 0.0))
    first = scale_vector(first, DERIVATIVE_STEP_RAD)
    second = cross(ray, first)
    a, c = project_ray(lens, add_scaled(ray, first, 1.0))
    b, d = project_ray(lens, add_scaled(ray, second, 1.0))
    a, b, c, d = a - pixel_x, b - pixel_x, c - pixel_y, d - pixel_y
    factor = 1 / (a * d - b * c)
    by_x = add_scaled(scale_vector(first, d * factor), second, -c * factor)
    return by_x, add_scaled(scale_vector(second, a * factor), first, -b * factor)


@kernel
def project_rays(lens: Lens, rays: Double2D) -> Array:
    """Return the pixels (N, 2) of `rays` (N, 3)."""
    pixels = np.empty((len(rays), 2))
    for i in range(len(rays)):
        pixels[i, 0], pixels[i, 1] = project_ray(lens, load_vector(rays[i]))
    return pixels


@kernel
def unproject_pixels(lens: Lens, pixels: Double2D) -> Array:
    """Return the unit rays (N, 3) through `pixels` (N, 2)."""
    rays = np.empty((len(pixels), 3))
    for i in range(len(pixels)):
        store_vector(rays[i], unproject_pixel(lens, pixels[i, 0], pixels[i, 1]))
    return rays


@kernel
def differentiate_rays(lens: Lens, pixels: Double2D, rays: Double2D) -> Array:
    """Return the derivatives (N, 2, 3) of the unit `rays` (N, 3) of `pixels` (N, 2) by x and by y."""
    derivatives = np.empty((len(pixels), 2, 3))
    for i in range(len(pixels)):
        by_x, by_y = differentiate_ray(lens, load_vector(rays[i]), pixels[i, 0], pixels[i, 1])
        store_vector(derivatives[i, 0], by_x)
        store_vector(derivatives[i, 1], by_y)
    return derivatives
