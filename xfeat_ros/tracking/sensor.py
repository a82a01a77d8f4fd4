"""Validates and prepares the arguments of `Tracker.track`."""

from dataclasses import dataclass

import numpy as np

from xfeat_ros.depth.depth_image import DepthImage
from xfeat_ros.depth.measurements import DepthMeasurements, DepthSource, create_empty_measurements
from xfeat_ros.depth.stereo import StereoRig
from xfeat_ros.features.frame import Frame
from xfeat_ros.features.image import WorkingImage, prepare_image
from xfeat_ros.geometry.camera import Camera
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.stamps import validate_stamp
from xfeat_ros.utils.workers import Workers

SENSOR_SETTINGS = ("sensor", "max_pixels", "remove_dots")


@dataclass
class TrackerInput:
    image: WorkingImage
    stamp_ns: int
    camera: Camera | None  # for the size of this image
    is_metric: bool  # There is a camera, and the sensor measures depth.
    depth_source: DepthSource | None  # None unless it is metric and has a right or depth image
    _latest_measurement: tuple[Frame, DepthMeasurements] | None = None

    def measure_depths(self, frame: Frame, offset_px: float, workers: Workers) -> DepthMeasurements:
        """Return the rays and the depths of the keypoints of `frame`. The latest frame's are cached."""
        if self._latest_measurement is None or self._latest_measurement[0] is not frame:
            keypoints = frame.features.keypoints
            rays = self.camera.unproject(keypoints) if self.camera else np.full((len(keypoints), 3), np.nan)
            if self.depth_source:
                measurements = self.depth_source.measure_depths(frame, rays, offset_px, workers)
            else:
                measurements = create_empty_measurements(rays)
            self._latest_measurement = frame, measurements
        return self._latest_measurement[1]


class Sensor:
    """A camera, used as the setting `sensor` specifies."""

    def __init__(self, camera: Camera | None, config: TrackerConfig) -> None:
        self.camera = camera
        self._resized_camera = camera
        self._config = config
        self._stereo_rig = StereoRig(camera) if camera and config.sensor == "stereo" else None
        self._is_first_image = True

    def read_input(self, image: Array, stamp_ns: object, right: Array | None, depth: Array | None) -> TrackerInput:
        """Return the prepared arguments. Raise `InputError` for any that cannot be tracked."""
        config = self._config
        valid_stamp_ns = validate_stamp(stamp_ns)
        working_image = prepare_image(image, config.max_pixels, config.remove_dots)
        camera = self._resized_camera
        if self.camera and camera and (camera.width, camera.height) != working_image.size:
            camera = self._resized_camera = self.camera.resize(*working_image.size)
        for name, value, sensor in (("right", right, "stereo"), ("depth", depth, "rgbd")):
            if value is None and config.sensor == sensor and self._is_first_image:
                raise InputError(f"sensor {sensor} needs {name} with the first image")
            if value is not None and config.sensor != sensor:
                raise InputError(f"{name} is for sensor {sensor}, and the sensor is {config.sensor}")
        source: DepthSource | None = None
        if self._stereo_rig and right is not None:
            source = self._stereo_rig.read_pair(image, right, working_image.is_blank, config.max_pixels)
        elif camera and depth is not None:
            source = DepthImage(depth, working_image.size)
        self._is_first_image = False
        return TrackerInput(
            working_image, valid_stamp_ns, camera, camera is not None and config.sensor != "mono", source
        )
