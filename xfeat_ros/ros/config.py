"""The node's parameters. The command line reads them too, so this file does not import ROS."""

from dataclasses import dataclass

from xfeat_ros.inertial.imu import Imu
from xfeat_ros.io.calibration.entries import MAX_TIME_SHIFT_S
from xfeat_ros.io.recording import MAX_PAIR_GAP_S
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.settings import Settings, setting

TIME_OFFSET_LIMITS_S = (-float(MAX_TIME_SHIFT_S), float(MAX_TIME_SHIFT_S))


@dataclass(frozen=True)
class PairingConfig(Settings):
    max_pair_gap_s: float = setting(
        MAX_PAIR_GAP_S,
        "The maximum stamp difference between an image and its right or depth image. 0 requires equal stamps.",
        (0.0, 1.0),
    )
    depth_unit_m: float = setting(
        0.0,
        "Metres per unit of the depth image. 0 reads integers as millimetres and floats as metres.",
        (0.0, 1000.0),
    )


@dataclass(frozen=True)
class InputConfig(PairingConfig):
    rectified: str = setting(
        "auto",
        "Whether the image is already undistorted, so that P applies. auto: detect it from the topic or the images.",
        choices=("auto", "true", "false"),
    )
    optical_frame: str = setting(
        "auto",
        "Whether the image's frame is optical, or a link with x forward. auto: optical, with no odometry if ambiguous.",
        choices=("auto", "true", "false"),
    )
    queue_frames: bool = setting(False, "Track every frame in order, as for a replay, instead of only the newest.")


@dataclass(frozen=True)
class OdometryConfig(Settings):
    base_frame: str = setting(
        "base_link", "The odometry's child frame, which TF must connect to the image's. If empty, the image's frame."
    )
    odom_frame: str = setting("odom", "The odometry's parent frame.")
    publish_tf: bool = setting(False, "Broadcast odom_frame to base_frame. Leave it off if a filter or a driver does.")


@dataclass(frozen=True)
class AuxiliarySensorConfig(Settings):
    imu_topic: str = setting("", "The topic of an IMU, as sensor_msgs/Imu. If empty, none is used.")
    accelerometer_topic: str = setting(
        "", "The accelerometer's sensor_msgs/Imu topic, if the driver publishes only the gyroscope on imu_topic."
    )
    imu_calibration: str = setting(
        "", "A Kalibr chain or a EuRoC camera's sensor.yaml with the IMU's extrinsics. If empty, they come from TF."
    )
    imu_time_offset_s: float = setting(
        0.0, "Added to the IMU's stamps, besides the time shift in imu_calibration.", TIME_OFFSET_LIMITS_S
    )
    gyroscope_noise_density: float = setting(
        Imu.gyroscope_noise_density, "The gyroscope's noise on the running robot, in rad/s/sqrt(Hz).", (1e-05, 0.1)
    )
    accelerometer_noise_density: float = setting(
        Imu.accelerometer_noise_density,
        "The accelerometer's noise on the running robot, in m/s^2/sqrt(Hz).",
        (0.0001, 1.0),
    )
    wheel_odom_topic: str = setting("", "The topic of wheel odometry, as nav_msgs/Odometry. If empty, none is used.")
    wheel_time_offset_s: float = setting(0.0, "Added to the wheel odometry's stamps.", TIME_OFFSET_LIMITS_S)

    def build_imu(self, camera_from_imu: Array) -> Imu:
        return Imu(camera_from_imu, self.gyroscope_noise_density, self.accelerometer_noise_density)


@dataclass(frozen=True)
class MapConfig(Settings):
    map_mode: str = setting(
        "off",
        "mapping closes loops, and continues map_file if that exists. localization finds the camera in map_file.",
        choices=("off", "mapping", "localization"),
    )
    map_file: str = setting("", "The map to open. In mapping, it is also saved by save_map and at shutdown.")
    map_frame: str = setting("map", "The frame of map_pose, and the parent of odom_frame on TF.")

    def __post_init__(self) -> None:
        mode: object = self.map_mode
        if mode is False:  # YAML reads an unquoted off as a boolean.
            object.__setattr__(self, "map_mode", "off")
        super().__post_init__()


@dataclass(frozen=True)
class NodeConfig(MapConfig, AuxiliarySensorConfig, OdometryConfig, InputConfig, TrackerConfig):
    """Every parameter of the node."""

    odom_rate_hz: float = setting(
        0.0,
        "The rate of the odometry and TF, predicted by the IMU or the wheels. 0 follows the camera's frames and rate.",
        (0.0, 1000.0),
    )
    vins: str = setting(
        "none", "Also publish tracks for the estimator of VINS-Mono or VINS-Fusion.", choices=("none", "mono", "fusion")
    )
    vins_rate_hz: float = setting(10.0, "The maximum rate at which the VINS tracks are published.", (1.0, 1000.0))
    autostart: bool = setting(True, "Configure and activate at start-up. Turn it off for a lifecycle manager.")
