"""Camera and stereo rig calibration: projection of rays to pixels, and its inverse."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from xfeat_ros.geometry.lenses import LENS_MODELS, build_lens, project_rays, unproject_pixels
from xfeat_ros.utils.arrays import Array, Row
from xfeat_ros.utils.errors import InputError

ASPECT_TOLERANCE = 0.005  # Enough for sides rounded to whole pixels.
MAX_K_RATIO = 1e4  # of a focal length to the longer image side, and of that side to a focal length
MIN_BASELINE_M = 1e-4
MAX_BASELINE_M = 1e4
MIN_AXES_COSINE = 0.5  # of the angle between the optical axes of a stereo pair


@dataclass(frozen=True, eq=False)
class Camera:
    """A calibration, as in `sensor_msgs/CameraInfo`.

    `K` is the 3x3 camera matrix. `model` determines the coefficients in `D`:

    - `plumb_bob` or `rational_polynomial`: k1, k2, p1, p2, k3, k4, k5, k6, s1 to s4, and the two tilts, as in OpenCV;
    - `equidistant` (fisheye): k1 to k4;
    - `omni`: xi, k1, k2, p1, p2; `double_sphere`: xi, alpha; `eucm`: alpha, beta. These are as in Kalibr.

    The left camera of a stereo rig also describes the right one. For a rectified pair that shares `K`, `baseline` is
    the right camera's offset along x, in metres. Any other rig has the `right` camera and `right_from_left`, the 4x4
    transform of points from the left optical frame to the right one.
    """

    width: int
    height: int
    K: Array
    D: Array = field(default_factory=lambda: np.zeros(0))
    model: str = "plumb_bob"
    baseline: float | None = None
    right: "Camera | None" = None
    right_from_left: Array | None = None

    def __post_init__(self) -> None:
        if self.model not in LENS_MODELS:
            raise InputError(f"distortion model {self.model!r} is not one of {', '.join(LENS_MODELS)}")
        if not all(isinstance(side, Real) and 0 < side < 2**32 for side in (self.width, self.height)):
            raise InputError(
                f"the calibration's width and height must be positive and below 2^32, not {self.width}x{self.height}"
            )
        matrix = _to_finite_array("K", self.K)
        coefficients = _to_finite_array("D", [] if self.D is None else self.D)
        if matrix.size != 9 or matrix[0] <= 0 or matrix[4] <= 0 or list(matrix[[3, 6, 7, 8]]) != [0, 0, 0, 1]:
            raise InputError(f"K must be [fx s cx, 0 fy cy, 0 0 1] with positive focal lengths, not {matrix.tolist()}")
        relative_intrinsics = matrix[[0, 4, 1, 2, 5]] / max(self.width, self.height)
        if min(relative_intrinsics[:2]) < 1 / MAX_K_RATIO or abs(relative_intrinsics).max() > MAX_K_RATIO:
            raise InputError(f"K {matrix.tolist()} is out of range for an image of {self.width}x{self.height}")
        coefficient_count = LENS_MODELS[self.model].coefficient_count
        if coefficients[coefficient_count:].any():
            raise InputError(
                f"{self.model} takes at most {coefficient_count} distortion coefficients, and D has {coefficients.size}"
            )
        object.__setattr__(self, "K", matrix.reshape(3, 3))
        object.__setattr__(self, "D", np.concatenate([coefficients, np.zeros(coefficient_count)])[:coefficient_count])
        with np.errstate(all="ignore"):
            if not 1 / MAX_K_RATIO < self._magnification < MAX_K_RATIO:
                raise InputError(f"xi is {self.D[0]}, which is out of range for model {self.model}")
        self._check_rig()

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        return isinstance(other, Camera) and all(
            np.array_equal(getattr(self, member.name), getattr(other, member.name)) for member in fields(self)
        )

    @property
    def is_stereo(self) -> bool:
        return self.baseline is not None or self.right is not None

    @property
    def monocular(self) -> "Camera":
        """A copy of this camera without the stereo fields."""
        return replace(self, baseline=None, right=None, right_from_left=None)

    def get_right_calibration(self) -> tuple["Camera", Array]:
        """Return (right camera, right_from_left (4, 4)), from either `baseline` or the explicit fields."""
        if self.right is not None and self.right_from_left is not None:
            return self.right, self.right_from_left
        if self.baseline is None:
            raise InputError("sensor stereo needs a camera with a baseline, or with right and right_from_left")
        right_from_left = np.eye(4)
        right_from_left[0, 3] = -self.baseline
        return self.monocular, right_from_left

    @cached_property
    def lens(self) -> Row:
        """The row of `LENS` that kernels take."""
        return build_lens(self.model, self.K, self.D, self.height, self.focal_px)

    @property
    def _magnification(self) -> float:
        """The scale at the principal point, relative to a pinhole with the same `K`."""
        return float(1 / (1 + np.float64(LENS_MODELS[self.model].get_parameters(self.D).xi)))

    @cached_property
    def focal_px(self) -> float:
        """The effective focal length, in pixels per radian at the principal point."""
        return math.sqrt(self.K[0, 0] * self.K[1, 1]) * self._magnification

    @property
    def pinhole_matrix(self) -> Array:
        """The `K` (3, 3) of the pinhole camera that matches this one near the principal point."""
        matrix: Array = self.K * (self._magnification, self._magnification, 1)
        return matrix

    @property
    def is_pinhole(self) -> bool:
        return LENS_MODELS[self.model] is LENS_MODELS["plumb_bob"] and not self.D.any()

    def compute_rectification(self) -> tuple[Array, Array, float]:
        """Return (left_from_view (3, 3), right_from_view (3, 3), baseline_m), for a view with x along the baseline."""
        right_from_left = self.get_right_calibration()[1]
        rotation = right_from_left[:3, :3]
        x_axis = -rotation.T @ right_from_left[:3, 3]
        y_axis = np.cross(np.add(rotation[2], (0, 0, 1)), x_axis)
        axes = np.c_[x_axis, y_axis, np.cross(x_axis, y_axis)]
        axes /= np.linalg.norm(axes, axis=0)
        return axes, rotation @ axes, float(np.linalg.norm(x_axis))

    def resize(self, width: int, height: int) -> "Camera":
        """Return the calibration for the image scaled to `width` x `height`, which must keep the aspect ratio."""
        if (width, height) == (self.width, self.height):
            return self
        scale_x, scale_y = width / self.width, height / self.height
        if abs(scale_x / scale_y - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"the image is {width}x{height}, but the calibration is for {self.width}x{self.height}, "
                "which has another aspect ratio"
            )
        right = self.right and self.right.resize(round(self.right.width * scale_x), round(self.right.height * scale_y))
        return replace(self, width=width, height=height, K=build_scaling_matrix(scale_x, scale_y) @ self.K, right=right)

    def unproject(self, pixels: Array) -> Array:
        """Return unit rays (N, 3) in the optical frame through `pixels` (N, 2); NaN where the model has no inverse."""
        return unproject_pixels(self.lens, np.array(pixels, np.float64, order="C"))

    def project(self, rays: Array) -> Array:
        """Return the pixels (N, 2) of `rays` (N, 3) of any length; NaN outside the valid range of the lens model."""
        return project_rays(self.lens, np.array(rays, np.float64, order="C"))

    def _check_rig(self) -> None:
        """Validate and normalise the stereo fields. Raise `InputError` if the geometry is not that of a stereo pair."""
        if (self.right is None) != (self.right_from_left is None) or (self.right and self.baseline is not None):
            raise InputError("a stereo camera takes either baseline, or both right and right_from_left")
        if self.baseline is not None:
            if (baseline := _to_finite_array("baseline", self.baseline)).size != 1:
                raise InputError(f"baseline must be one number, not {self.baseline!r}")
            object.__setattr__(self, "baseline", baseline.item())
        elif self.right_from_left is not None:
            object.__setattr__(self, "right_from_left", _to_rigid_transform("right_from_left", self.right_from_left))
        else:
            return
        right_from_left = self.get_right_calibration()[1]
        x, y, z = -right_from_left[:3, :3].T @ right_from_left[:3, 3]
        if math.hypot(x, y, z) < MIN_BASELINE_M:
            raise InputError("the stereo baseline is zero, so depth cannot be triangulated")
        if math.hypot(x, y, z) > MAX_BASELINE_M:
            raise InputError(f"the stereo baseline is {math.hypot(x, y, z):.3g} m; the limit is {MAX_BASELINE_M:.0f} m")
        if -x > abs(y):
            raise InputError(f"the right camera is {-x:.3f} m to the left of the left one: left and right are swapped")
        if abs(z) > math.hypot(x, y) or right_from_left[2, 2] < MIN_AXES_COSINE:
            raise InputError(
                "right_from_left must put the cameras side by side with similar optical axes, but the right camera is "
                f"at ({x:.3f}, {y:.3f}, {z:.3f}) m and the cosine between the axes is {right_from_left[2, 2]:.2f}"
            )


def build_scaling_matrix(scale_x: float, scale_y: float) -> Array:
    """Return the (3, 3) map of homogeneous pixels into a scaled image. Pixel centres have integer coordinates."""
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def _to_finite_array(name: str, values: ArrayLike) -> Array:
    """Return `values` as a flat, finite float64 array, or raise an `InputError` that names the parameter `name`."""
    try:
        numbers = np.array(values, np.float64).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{name} must contain numbers, not {values!r}") from None
    if not np.isfinite(numbers).all():
        raise InputError(f"{name} contains NaN or infinite values")
    return numbers


def _to_rigid_transform(name: str, values: ArrayLike) -> Array:
    """Return `values` as a rigid transform (4, 4), orthonormalising the rotation to remove a file's rounding errors."""
    if (numbers := _to_finite_array(name, values)).size == 16:
        transform = numbers.reshape(4, 4)
        u, singular_values, vt = np.linalg.svd(transform[:3, :3])
        if np.allclose([*singular_values, np.linalg.det(u @ vt), *transform[3]], [1, 1, 1, 1, 0, 0, 0, 1], atol=1e-2):
            if not np.allclose(
                singular_values, 1, 0, 1e-12
            ):  # An exact rotation is unchanged, so copies compare equal.
                transform[:3, :3] = u @ vt
            return transform
    raise InputError(f"{name} is not a rigid 4x4 transform")
