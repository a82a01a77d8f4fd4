"""Command-line options that are shared by several commands and the demo."""

import argparse
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from xfeat_ros.geometry.se3 import build_transform
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.trajectory import UNIT_TOLERANCE
from xfeat_ros.matching.matcher import PHOTOGRAPH_SETTINGS
from xfeat_ros.ros.config import AuxiliarySensorConfig, NodeConfig, OdometryConfig, PairingConfig
from xfeat_ros.ros.parameter_file import read_parameters
from xfeat_ros.training.config import TrainingConfig
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import SENSORS, TrackerConfig
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.settings import format_allowed_values

RATE_LIMITS_HZ = (0.001, 10_000)


def add_topic_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("topics of a bag, required if it has several candidates").add_argument
    add_argument("--image-topic", default="", metavar="TOPIC")
    add_argument("--camera-info-topic", default="", metavar="TOPIC")
    add_argument("--right-topic", default="", metavar="TOPIC")
    add_argument("--right-camera-info-topic", default="", metavar="TOPIC")
    add_argument("--depth-topic", default="", metavar="TOPIC")
    parser.add_argument(
        "--sensor", metavar="VALUE", help=f"{', '.join(SENSORS)}; by default, stereo or depth if the input has it"
    )


def add_input_options(parser: argparse.ArgumentParser) -> None:
    add_topic_options(parser)
    add_argument = parser.add_argument_group("input").add_argument
    add_argument("--calibration", type=Path, metavar="FILE", help="a calibration file; it replaces the input's own")
    add_argument(
        "--right-calibration", type=Path, metavar="FILE", help="the right camera's, unless --calibration has both"
    )
    add_argument("--right-images", type=Path, metavar="DIR", help="the right images, for an image directory")
    add_argument("--depth-images", type=Path, metavar="DIR", help="16-bit depth images, for an image directory")
    _add_settings(add_argument, fields(PairingConfig))
    add_argument("--rectified", choices=("auto", "true", "false"), help="whether the images are already undistorted")
    add_argument(
        "--optical-frame", choices=("auto", "true", "false"), help="false if the images name a link with x forward"
    )
    add_argument(
        "--ground-truth",
        default="",
        metavar="SOURCE",
        help="a trajectory file, a topic, another bag, tf, tf:FRAME or none",
    )
    add_argument("--body-frame", default="", metavar="FRAME", help="the TF frame whose pose the ground truth is")
    add_extrinsics_option(add_argument, "the ground truth's frame")
    add_argument(
        "--rate",
        type=float,
        default=ReadOptions.rate_hz,
        metavar="HZ",
        help="the frame rate of images without stamps (30)",
    )


def add_extrinsics_option(add_argument: Callable[..., object], frame_description: str) -> None:
    names = "X", "Y", "Z", "QX", "QY", "QZ", "QW"
    add_argument(
        "--body-to-camera",
        type=float,
        nargs=7,
        metavar=names,
        help=f"the pose of the camera's optical frame in {frame_description}",
    )


def add_odometry_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("odometry, for --bag").add_argument
    _add_settings(add_argument, [field for field in fields(OdometryConfig) if field.name != "publish_tf"])


def add_setting_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("tracker").add_argument
    add_argument(
        "--params-file", "--params", type=Path, metavar="FILE", help="the node's parameter file; options override it"
    )
    _add_settings(add_argument, [field for field in fields(TrackerConfig) if field.name != "sensor"])


def add_auxiliary_sensor_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("IMU and wheels").add_argument
    add_argument("--imu", action="store_true", help="use the recording's IMU")
    add_argument("--wheels", action="store_true", help="use the bag's wheel odometry")
    add_argument("--imu-topic", metavar="TOPIC", help="selects among several IMU topics; implies --imu")
    add_argument("--accelerometer-topic", metavar="TOPIC", help="if --imu-topic has the gyroscope alone; implies --imu")
    add_argument("--wheel-odom-topic", metavar="TOPIC", help="selects among several odometry topics; implies --wheels")
    _add_settings(add_argument, [field for field in fields(AuxiliarySensorConfig) if not field.name.endswith("_topic")])


def add_matcher_options(parser: argparse.ArgumentParser) -> None:
    settings = [
        field
        for field in fields(TrackerConfig)
        if not field.name.startswith(("sensor", "keyframe", "mask", "recovery"))
    ]
    _add_settings(parser.add_argument_group("matcher").add_argument, settings, PHOTOGRAPH_SETTINGS)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    _add_settings(parser.add_argument_group("training").add_argument, fields(TrainingConfig))


def _add_settings(
    add_argument: Callable[..., object], settings: Iterable[Field[Any]], defaults: Mapping[str, Any] = {}
) -> None:
    """Add one option per dataclass field in `settings`. `defaults` overrides the defaults shown in the help."""
    for field in settings:
        default = defaults.get(field.name, field.default)
        details = "; ".join(filter(None, (format_allowed_values(field), f"default {default}" if default else "")))
        help_text = field.metadata["description"] + (details and f" ({details})")
        argument_options = (
            {"action": argparse.BooleanOptionalAction}
            if isinstance(field.default, bool)
            else {"type": type(field.default), "metavar": "VALUE"}
        )
        add_argument(f"--{field.name.replace('_', '-')}", help=help_text, **argument_options)


def collect_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the validated settings from the parameter file and the options. Options take precedence."""
    file_settings = read_parameters(args.params_file) if getattr(args, "params_file", None) else {}
    settings = file_settings | {
        field.name: value for field in fields(NodeConfig) if (value := getattr(args, field.name, None)) is not None
    }
    NodeConfig.from_mapping(settings)
    return settings


def list_input_paths(args: argparse.Namespace, settings: Mapping[str, Any]) -> list[Path]:
    """Return every existing path that an argument other than `--out`, or a value of `settings`, names.

    All values are tested, so that a new option or parameter cannot be missed by the overlap check.
    """
    values = [value for name, value in vars(args).items() if name != "out"] + list(settings.values())
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    names = [str(item) for item in items if item and isinstance(item, str | Path)]
    candidates = dict.fromkeys([*names, *map(os.path.expanduser, names)])
    return [Path(name) for name in candidates if os.path.exists(name)]  # noqa: PTH110  pathlib raises for long names.


def build_topic_options(args: argparse.Namespace) -> ReadOptions:
    """Return the `ReadOptions` that select the sensor, the topics and the optical frame convention."""
    topics = {
        name: value for name, value in vars(args).items() if name.endswith("_topic") and hasattr(ReadOptions, name)
    }
    settings = collect_settings(args)
    return ReadOptions(sensor=settings.get("sensor", ""), optical_frame=NodeConfig(**settings).optical_frame, **topics)


def parse_body_from_camera(args: argparse.Namespace) -> Array | None:
    """Return `--body-to-camera` as a transform (4, 4), or None if the option is not set."""
    if not (values := args.body_to_camera):
        return None
    if not (np.isfinite(values).all() and abs(math.hypot(*values[3:]) - 1) < UNIT_TOLERANCE):
        raise InputError(f"--body-to-camera must be a finite position and a unit quaternion, not {values}")
    return build_transform(Rotation.from_quat(values[3:]).as_matrix(), values[:3])


def build_read_options(args: argparse.Namespace) -> ReadOptions:
    """Return the validated `ReadOptions` from the options and the parameter file."""
    config = NodeConfig(**collect_settings(args))
    if args.right_calibration and not args.calibration:
        raise InputError("--right-calibration requires --calibration for the left camera")
    if not RATE_LIMITS_HZ[0] <= args.rate <= RATE_LIMITS_HZ[1]:
        raise InputError("--rate must be from {} to {}, not {}".format(*RATE_LIMITS_HZ, args.rate))
    return replace(
        build_topic_options(args),
        imu=getattr(args, "imu", False) or bool(config.imu_topic or config.accelerometer_topic),
        imu_topic=config.imu_topic,
        accelerometer_topic=config.accelerometer_topic,
        imu_time_offset_s=config.imu_time_offset_s,
        imu_calibration=Path(config.imu_calibration).expanduser() if config.imu_calibration else None,
        wheels=getattr(args, "wheels", False) or bool(config.wheel_odom_topic),
        wheel_odom_topic=config.wheel_odom_topic,
        wheel_time_offset_s=config.wheel_time_offset_s,
        calibration=args.calibration,
        right_calibration=args.right_calibration,
        rectified=config.rectified,
        right_images=args.right_images,
        depth_images=args.depth_images,
        depth_unit_m=config.depth_unit_m,
        max_pair_gap_s=config.max_pair_gap_s,
        ground_truth=args.ground_truth,
        body_frame=args.body_frame,
        body_from_camera=parse_body_from_camera(args),
        rate_hz=args.rate,
    )
