"""Procedural images: a dead-leaves model whose leaves are textured shapes in perspective.

Occluding shapes whose sizes follow a power law give the edges, junctions and spectrum of a photograph.
"""

import math
import string
from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator

from xfeat_ros.utils.arrays import Array

SIDE_PX = 512
CANVAS_PX = 768  # The image is drawn at this size and downscaled, for anti-aliasing.
TEXTURE_PX = 256
TEXTURE_COUNT = 512  # per seed
SUBPIXEL_BITS = 4
CHARACTERS = list(string.ascii_letters + string.digits + 12 * " ")


def draw_procedural_image(seed: int, index: int) -> Array:
    """Return a grey uint8 image (512, 512) that depends only on `seed` and `index`."""
    random = np.random.default_rng([seed, index, 0])

    def sample_texture() -> Array:
        return _generate_texture(seed, int(random.integers(TEXTURE_COUNT)))

    background = cv2.resize(sample_texture(), (CANVAS_PX, CANVAS_PX), interpolation=cv2.INTER_CUBIC)
    canvas = random.uniform(0.2, 0.8) + sample_log_uniform(random, 0.005, 0.12) * background
    # The shapes of one image share three orientations, a contrast, and a probability of being textureless.
    orientations = np.eye(2) + random.normal(0, [[0.25, 0.08], [0.35, 0.25]], (3, 2, 2))
    contrast = random.uniform(0.06, 0.35)
    textureless_probability = random.uniform(0.1, 0.95)
    centre = np.zeros(2)
    for radius in _sample_radii(random):
        is_clustered = random.random() < 0.5  # Small objects occur in clusters.
        centre = (random.normal(centre, 2 * radius) if is_clustered else random.uniform(0, CANVAS_PX, 2)) % CANVAS_PX
        if random.random() < 0.1:
            _draw_curve(canvas, centre, radius, random)
            continue
        axes = random.choice(orientations) @ create_rotation(random.uniform(0, math.tau) * (random.random() < 0.3))
        shape_transform = np.eye(3)
        shape_transform[:2, :2] = axes * radius * random.lognormal(0, 0.6, 2)
        shape_transform[2, :2] = random.uniform(-0.15, 0.15, 2)
        amplitude = sample_log_uniform(
            random, *((0.002, 0.02) if random.random() < textureless_probability else (0.02, 0.22))
        )
        _draw_leaf(
            canvas, create_translation(centre) @ shape_transform, radius, sample_texture(), amplitude, contrast, random
        )
    image = cv2.resize(canvas, (SIDE_PX, SIDE_PX), interpolation=cv2.INTER_AREA)
    levels: Array = np.rint(255 * image.clip(0, 1))
    return levels.astype(np.uint8)


def sample_log_uniform(random: Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def create_rotation(angle_rad: float) -> Array:
    """Return the 2x2 matrix of a rotation by `angle_rad`."""
    return np.array([[math.cos(angle_rad), -math.sin(angle_rad)], [math.sin(angle_rad), math.cos(angle_rad)]])


def create_translation(offset: Array) -> Array:
    """Return the 3x3 homography of a translation by `offset` (2,)."""
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]], float)


def _sample_radii(random: Generator) -> Array:
    """Return the radii (N,) of an image's leaves in drawing order. Large ones tend to come first, and so lie behind."""
    small = random.uniform(5, 22) * (1 + random.pareto(4 / 3, int(sample_log_uniform(random, 10, 400))))
    radii = np.r_[small.clip(max=400), random.uniform(100, 400, random.integers(1, 7))]
    ordered: Array = radii[np.argsort(-radii * random.lognormal(0, 0.6, len(radii)))]
    return ordered


def _draw_curve(canvas: Array, start: Array, length: float, random: Generator) -> None:
    """Draw a random polyline from `start` on `canvas`, like a cable or a twig. Half of the curves are straight."""
    headings = random.uniform(0, math.tau) + np.cumsum(random.normal(0, random.choice([0, 0.3]), 12))
    path = start + np.cumsum(0.5 * length * np.c_[np.cos(headings), np.sin(headings)], axis=0)
    cv2.polylines(canvas, [path.astype(np.int32)], False, (random.random(),), int(random.integers(1, 6)))


def _draw_leaf(
    canvas: Array,
    canvas_from_shape: Array,
    radius: float,
    texture: Array,
    amplitude: float,
    contrast: float,
    random: Generator,
) -> None:
    """Draw a random textured shape on `canvas`. `canvas_from_shape` is the homography from a shape of radius 1."""
    outline = cv2.perspectiveTransform(_sample_outline(random)[None], canvas_from_shape)[0]
    top_left, bottom_right = np.clip([outline.min(0) - 10, outline.max(0) + 10], 0, CANVAS_PX).astype(int)
    if min(size := (bottom_right - top_left).tolist()) < 4:
        return
    region = canvas[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]]
    vertices = ((outline - top_left) * 2**SUBPIXEL_BITS).astype(np.int32)
    mask = cv2.fillPoly(np.zeros(region.shape, np.uint8), [vertices], (255,), cv2.LINE_AA, SUBPIXEL_BITS)
    coverage = mask * np.float32(1 / 255)

    texel = sample_log_uniform(random, 0.7, 2.8) / radius
    shape_from_texture = np.diag([texel, texel, 1]) @ create_translation(-random.uniform(0, TEXTURE_PX, 2))
    warp = create_translation(-top_left) @ canvas_from_shape @ shape_from_texture
    pattern = cv2.warpPerspective(texture, warp, size, borderMode=cv2.BORDER_REFLECT)
    level = np.clip(random.normal(region[::4, ::4].mean(), contrast), 0.03, 0.97)
    shading = cv2.resize(random.normal(level, random.uniform(0, 0.1), (2, 2)).astype(np.float32), size)
    if random.random() < 0.4:
        shadow = cv2.blur(np.roll(coverage, random.integers(-5, 6, 2), (0, 1)), (9, 9))
        region *= 1 - random.uniform(0, 0.6) * shadow
    region += coverage * (shading + amplitude * pattern - region)
    if random.random() < 0.25:
        cv2.polylines(region, [vertices], True, (random.random(),), int(random.integers(1, 7)), shift=SUBPIXEL_BITS)


def _sample_outline(random: Generator) -> Array:
    """Return an outline (N, 2) about the origin: a square, a polygon, or a disc with a randomly perturbed radius."""
    shape_type = random.choice(["square", "polygon", "disc"], p=[0.6, 0.15, 0.25])
    if shape_type == "square":
        return np.array([[1.0, 1], [-1, 1], [-1, -1], [1, -1]])
    if shape_type == "polygon":
        points = np.exp(1j * np.sort(random.uniform(0, math.tau, random.integers(3, 8))))
    else:
        spectrum = np.r_[0, 0, random.normal(0, 1, 22) * np.exp(1j * random.uniform(0, math.tau, 22)) / np.r_[2:24]]
        rim = (random.choice([0, 8, 16]) * np.fft.irfft(spectrum, 96)).clip(-0.8, 0.8)
        points = (1 + rim) * np.exp(1j * np.linspace(0, math.tau, 96, endpoint=False))
    outline: Array = np.c_[points.real, points.imag]
    return outline


@lru_cache(TEXTURE_COUNT)
def _generate_texture(seed: int, index: int) -> Array:
    """Return a float32 texture (256, 256) of about zero mean and unit variance, determined by `seed` and `index`."""
    random = np.random.default_rng([seed, index, 1])
    generators: list[Callable[[Generator], Array]] = [
        _generate_clouds,
        _generate_clouds,
        _generate_grain,
        _generate_stains,
        _generate_tiles,
        _generate_tiles,
        _generate_text,
        _generate_pebbles,
        _generate_stripes,
    ]
    pattern = _standardise_values(generators[index % len(generators)](random)) + random.uniform(
        0, 0.3
    ) * _generate_clouds(random)
    return np.ascontiguousarray(np.rot90(pattern, int(random.integers(4))), np.float32)


def _standardise_values(values: Array) -> Array:
    standardised: Array = (values - values.mean()) / (values.std() + 1e-9)
    return standardised


def _generate_clouds(random: Generator, elongation: float = 1) -> Array:
    """Return standardised noise with a power-law spectrum, stretched vertically by `elongation`."""
    frequencies = np.hypot(elongation * np.fft.fftfreq(TEXTURE_PX)[:, None], np.fft.rfftfreq(TEXTURE_PX))
    gains = (frequencies + 0.01) ** -random.uniform(0.8, 2.1) * np.exp(-((frequencies / 0.3) ** 2))
    return _standardise_values(np.fft.irfft2(gains * np.fft.rfft2(random.normal(size=(TEXTURE_PX, TEXTURE_PX)))))


def _generate_grain(random: Generator) -> Array:
    return _generate_clouds(random, random.uniform(3, 20))


def _generate_stains(random: Generator) -> Array:
    stains: Array = np.tanh(3 * _generate_clouds(random) - random.uniform(0, 4.5))
    return stains


def _generate_tiles(random: Generator) -> Array:
    """Return a grid of rectangles with random intensities, like bricks, windows or keys."""
    width, height = (sample_log_uniform(random, 9, 80) for _ in range(2))
    y, x = np.mgrid[:TEXTURE_PX, :TEXTURE_PX]
    rows, fraction_y = np.divmod(y / height, 1)
    columns, fraction_x = np.divmod(x / width + rows % 2 * random.choice([0, 0, 0.5]), 1)
    levels = random.normal(random.uniform(-1, 1), random.uniform(0, 0.5), (int(rows.max()) + 1, int(columns.max()) + 1))
    tiles: Array = levels[rows.astype(int), columns.astype(int)] * (
        np.minimum(fraction_y, fraction_x) > random.uniform(0.05, 0.6)
    )
    return tiles


def _generate_text(random: Generator) -> Array:
    page = np.zeros((TEXTURE_PX, TEXTURE_PX), np.uint8)
    baseline = 0.0
    while baseline < TEXTURE_PX:
        scale = sample_log_uniform(random, 0.4, 2.4)
        text = "".join(random.choice(CHARACTERS, random.integers(3, 35)))
        baseline += scale * random.uniform(25, 65)
        font, thickness, indent = random.integers([0, 1, 0], [8, 3, 30]).tolist()
        cv2.putText(page, text, (indent, int(baseline)), font, scale, (255,), thickness, cv2.LINE_AA)
    return page * float(random.choice([-1, 1]))


def _generate_pebbles(random: Generator) -> Array:
    """Return overlapping random ellipses, like gravel or foliage."""
    texture = np.full((TEXTURE_PX, TEXTURE_PX), 128, np.uint8)
    for radius in (random.uniform(2, 8) * (1 + random.pareto(2, random.integers(100, 1100)))).clip(max=80):
        x, y, angle, level = random.integers([TEXTURE_PX, TEXTURE_PX, 180, 256]).tolist()
        cv2.ellipse(texture, ((x, y), (2 * radius, radius * random.uniform(0.4, 2)), angle), (level,), cv2.FILLED)
    return texture


def _generate_stripes(random: Generator) -> Array:
    """Return vertical stripes of random widths and intensities, like books or a fence."""
    starts = random.random(TEXTURE_PX) < sample_log_uniform(random, 0.04, 0.35)
    return np.broadcast_to(random.normal(size=TEXTURE_PX + 1)[np.cumsum(starts)], (TEXTURE_PX, TEXTURE_PX))
