"""Creates pairs of views that a known homography relates, and degrades them with noise and blur."""

import math
from copy import deepcopy
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from xfeat_ros.training.procedural import create_rotation, create_translation, sample_log_uniform
from xfeat_ros.utils.arrays import Array

VIEW_SIZE = (320, 256)
# The maximum differences between the two views. Most pairs differ by a fraction of these.
MAX_ROLL_RAD = math.radians(35)
MAX_ZOOM = 1.5
MAX_SHEAR = 0.2
MAX_TILT = 0.2  # the change of scale from the centre to the edge
MAX_SHIFT_PX = 32

NOISE_PROBABILITY = 0.3  # per pair
BLUR_PROBABILITY = 0.25  # per pair
NOISE_RANGE = (0.08, 1.5)  # relative to the view's standard deviation
DEFOCUS_RANGE_PX = (1.0, 6.5)
MOTION_BLUR_RANGE_PX = (4.0, 25.0)


@dataclass(frozen=True)
class ViewPair:
    views: Array  # (2, H, W) float32, scaled as crops of a standardised frame are
    teacher_views: Array  # the same, but with the other frame's sensor noise if the source image has two frames
    first_from_second: Array  # (3, 3) homography in pixels


def create_view_pair(source_image: Array, random: Generator) -> ViewPair:
    """Return two randomly warped views of the grey uint8 `source_image`, which is reflected at its borders.

    A `source_image` (H, W, 2) holds two aligned frames. Each view then uses one, so that their noise is independent.
    """
    view_size = np.array(VIEW_SIZE)
    source_size = np.array(source_image.shape[1::-1])
    centred_from_view = create_translation(-(view_size - 1) / 2)
    view_centre = (source_size - 1) / 2 + random.uniform(-0.5, 0.5, 2) * (source_size - view_size).clip(min=0)
    source_from_first = create_translation(view_centre) @ _sample_homography(random, 0.6) @ centred_from_view
    first_from_second = (
        np.linalg.inv(centred_from_view) @ _sample_homography(random, random.uniform(0.1, 1)) @ centred_from_view
    )
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    views = []
    teacher_views = []
    for index, transform in enumerate((source_from_first, source_from_first @ first_from_second)):
        view = cv2.warpPerspective(source_image, transform, VIEW_SIZE, flags=flags, borderMode=cv2.BORDER_REFLECT)
        if view.ndim == 3:
            teacher_views.append(_simulate_exposure(view[..., 1 - index], deepcopy(random)))
            view = view[..., index]
        views.append(_simulate_exposure(view, random))
    return ViewPair(np.stack(views), np.stack(teacher_views or views), first_from_second)


def degrade_views(views: Array, random: Generator) -> Array:
    """Return `views` (2, H, W) with random low-light noise, defocus or motion blur, or with none of them.

    Both views usually get the same severity.
    """
    noise_level = sample_log_uniform(random, *NOISE_RANGE) * (random.random() < NOISE_PROBABILITY)
    is_blurred = random.random() < BLUR_PROBABILITY
    is_motion_blur = random.random() < 0.4
    blur_px = random.uniform(*(MOTION_BLUR_RANGE_PX if is_motion_blur else DEFOCUS_RANGE_PX))
    results = []
    for view in views:
        severity = 1.0 if random.random() < 0.75 else random.uniform(0.1, 1)
        if is_blurred and is_motion_blur:
            view = cv2.filter2D(view, -1, _create_motion_blur_kernel(severity * blur_px, random.uniform(0, math.pi)))
        elif is_blurred:
            view = cv2.GaussianBlur(view, (0, 0), severity * blur_px)
        if is_blurred or noise_level:  # The sensor adds its noise after any blur.
            noise_ratio = severity * noise_level + sample_log_uniform(random, 0.004, 0.04)
            view = (view + noise_ratio * float(view.std()) * _sample_sensor_noise(random)) / math.hypot(1, noise_ratio)
        results.append(view)
    return np.stack(results)


def _sample_homography(random: Generator, strength: float) -> Array:
    """Return a random homography (3, 3) about the origin, in pixels. `strength`, from 0 to 1, scales its limits."""
    roll, zoom, stretch, shear, *others = strength * random.uniform(-1, 1, 8)
    homography = np.eye(3)
    distortion = np.eye(2) + MAX_SHEAR * np.array([[stretch, shear], [0, -stretch]])
    homography[:2, :2] = MAX_ZOOM**zoom * create_rotation(MAX_ROLL_RAD * roll) @ distortion
    homography[:2, 2] = MAX_SHIFT_PX * np.array(others[:2])
    homography[2, :2] = MAX_TILT * np.array(others[2:]) / (VIEW_SIZE[0] / 2)
    return homography


def _simulate_exposure(view: Array, random: Generator) -> Array:
    """Return the uint8 `view` as roughly standardised float32, with random gamma, lighting, lens blur and noise."""
    response = (np.linspace(0, 1, 256) ** sample_log_uniform(random, 0.7, 1.7)).astype(np.float32)
    light = random.lognormal(0, random.uniform(0, 0.3), (3, 4)).astype(np.float32)
    values = np.minimum(cv2.LUT(view, response) * cv2.resize(light, VIEW_SIZE, interpolation=cv2.INTER_CUBIC), 1)
    values = cv2.GaussianBlur(values, (0, 0), 0.25 + 1.1 * random.random() ** 2)
    values += random.uniform(0, 0.008) * _sample_sensor_noise(random)
    gain = sample_log_uniform(random, 0.45, 1.35) / (float(values.std()) + 0.02)
    scaled: Array = gain * (values - values.mean()) + random.uniform(-0.7, 0.7)
    return scaled


def _sample_sensor_noise(random: Generator) -> Array:
    """Return noise (H, W) of unit variance. It is sometimes spatially correlated, as by demosaicing or compression."""
    noise: Array = random.standard_normal(VIEW_SIZE[::-1], np.float32)
    if random.random() < 0.4:
        noise = cv2.GaussianBlur(noise, (0, 0), random.uniform(0.3, 0.8))
        noise = noise / noise.std()
    return noise


def _create_motion_blur_kernel(length_px: float, angle_rad: float) -> Array:
    """Return a normalised line kernel of `length_px` at `angle_rad`, centred so that it does not shift the image."""
    radius = math.ceil(length_px / 2) + 1
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    along, across = abs(np.tensordot(create_rotation(angle_rad), [x, y], 1))
    kernel: Array = (length_px / 2 + 1 - along).clip(0, 1) * (1 - across).clip(min=0)
    kernel /= kernel.sum()
    return kernel.astype(np.float32)
