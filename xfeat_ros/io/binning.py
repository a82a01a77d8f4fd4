"""Applies the `binning` and `roi` fields of a `CameraInfo` to a camera.

REP 104 defines K on the full, unbinned sensor. A camera that was calibrated with binning or an ROI enabled has a K
that already includes them, but its driver still sets the fields. The principal point distinguishes these cases,
because the optical axis is near the centre of the sensor.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from xfeat_ros.geometry.camera import Camera, build_scaling_matrix
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

# Distances of the principal point from the sensor's centre, as fractions of the sensor's side.
TYPICAL_CENTRE_OFFSET = 0.05  # Up to this offset, the stated interpretation is accepted without comparison.
MAX_CENTRE_OFFSET = 0.1  # Largest offset at which another interpretation can replace the stated one.
MIN_OFFSET_RATIO = 3  # The replacement's offset must also be smaller by this factor.


def apply_binning_and_roi(camera: Camera, info: Any, principal_point: Array) -> Camera:
    """Return the camera of the delivered image. `principal_point` (2,) is that of the raw lens in `info`."""
    binning = np.maximum(1, [info.binning_x, info.binning_y]).astype(float)
    stated_size = np.array([info.width, info.height], float)
    roi_offset = np.array([info.roi.x_offset, info.roi.y_offset], float)
    roi_size = np.array([info.roi.width or info.width, info.roi.height or info.height], float)
    if (binning == 1).all() and not roi_offset.any() and (roi_size == stated_size).all():
        return camera

    # The pixel grids that K may be defined on, each as a map from the sensor's pixels.
    sensor = np.eye(3)
    cropped = np.array([[1, 0, -roi_offset[0]], [0, 1, -roi_offset[1]], [0, 0, 1]])
    binned = build_scaling_matrix(*1 / binning)
    delivered = binned @ cropped
    image_size = roi_size // binning

    # A stated size that does not contain the ROI is not the sensor's. The ROI is then assumed to be centred.
    if (roi_offset + roi_size <= stated_size).all():
        stated_grid, sensor_size = sensor, stated_size
    elif (stated_size == image_size).all():
        stated_grid, sensor_size = delivered, 2 * roi_offset + roi_size
    elif (stated_size == roi_size).all():
        stated_grid, sensor_size = cropped, 2 * roi_offset + roi_size
    else:
        stated_grid, sensor_size = binned, stated_size * binning

    grids = stated_grid, delivered, binned, cropped, sensor
    offsets = [abs(np.linalg.solve(grid, [*principal_point, 1])[:2] / sensor_size - 0.5).max() for grid in grids]
    index = 0 if offsets[0] <= TYPICAL_CENTRE_OFFSET else int(np.argmin(offsets))
    if index and offsets[index] > min(MAX_CENTRE_OFFSET, offsets[0] / MIN_OFFSET_RATIO):
        raise InputError(
            f"the principal point ({principal_point[0]:g}, {principal_point[1]:g}) does not show whether K is for the "
            f"full {info.width}x{info.height} sensor, or already includes binning {binning[0]:.0f}x{binning[1]:.0f} "
            f"and the {roi_size[0]:.0f}x{roi_size[1]:.0f} ROI at ({roi_offset[0]:.0f}, {roi_offset[1]:.0f}). State K "
            "and the size of the delivered image, with zero binning and roi"
        )
    matrix = camera.K if grids[index] is delivered else delivered @ np.linalg.solve(grids[index], camera.K)
    return replace(camera, width=int(image_size[0]), height=int(image_size[1]), K=matrix)
