"""Run a field case through the library or `xfeat-ros eval`. `node_route` runs it through the node."""

import csv
import json
from dataclasses import dataclass, field
from typing import Any

import clips

from xfeat_ros import InputError, State, Tracker
from xfeat_ros.cli import main
from xfeat_ros.io.bags import types
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.camera_info import is_rectified, parse_camera_infos
from xfeat_ros.io.images import get_image_fields
from xfeat_ros.io.messages import ResultMessages, build_header_fields
from xfeat_ros.io.recording import Capture
from xfeat_ros.ros.config import NodeConfig

FRAME_ID = "optical"
SECONDARY_TOPICS = {"stereo": "camera/right/image_raw", "rgbd": "camera/depth/image_raw"}
INFO_TOPICS = ("camera/camera_info", "camera/right/camera_info")


@dataclass(frozen=True)
class InputFrame:
    """One frame as the camera publishes it. `infos` holds the fields of the `CameraInfo` messages that precede it."""

    image: Any
    true_pose: Any
    stamp_ns: int
    infos: tuple = ()
    secondary_image: Any = None
    secondary_frame_id: str = FRAME_ID


@dataclass(frozen=True)
class Case:
    """Input frames and the expected output.

    `state_pattern` is a regular expression over one letter per frame: the initial of its `State`, or D if it is
    dropped. `expected_message` is a fragment of the error output, required if a frame is dropped or uncalibrated.
    """

    frames: list
    state_pattern: str
    expected_message: str | None = None
    segment_count: int = 1
    sensor: str = "mono"
    settings: dict = field(default_factory=dict)
    max_error_deg: float = 0.15
    max_rotation_only_error_deg: float = 0  # raises the rotation tolerance of frames in ROTATION_ONLY
    is_rectified: bool = False  # Passed to the library. The node and eval must detect it.

    def __post_init__(self):
        expects_error = bool(set(self.state_pattern) & set("DU"))
        assert bool(self.expected_message) == expects_error, f"{self.expected_message=} for {self.state_pattern=}"

    def build_messages(self, frame):
        """Return (topic, message_type, fields) for every message of `frame`, the `CameraInfo` messages first."""
        header = {"header": build_header_fields(frame.stamp_ns, FRAME_ID)}
        messages = [
            (topic, types.CAMERA_INFO, info | header) for topic, info in zip(INFO_TOPICS, frame.infos, strict=False)
        ]
        for topic, image, frame_id in (
            ("camera/image_raw", frame.image, FRAME_ID),
            (SECONDARY_TOPICS.get(self.sensor), frame.secondary_image, frame.secondary_frame_id),
        ):
            if image is not None:
                message_type = types.COMPRESSED_IMAGE if hasattr(image, "format") else types.IMAGE
                fields = get_image_fields(image) | {"header": build_header_fields(frame.stamp_ns, frame_id)}
                messages.append((topic, message_type, fields))
        return messages


def format_states(outputs):
    """Return one letter per output: the initial of its `State`, or D for None."""
    return "".join(State(matches.state).name[0] if matches else "D" for matches in outputs)


def run_library(case):
    """Return (outputs, error_output): a `Matches` per frame, or None if it is dropped, and the error messages."""
    config = NodeConfig(sensor=case.sensor, **case.settings)
    tracker = Tracker(None, config)
    result_messages = ResultMessages()
    infos = []
    outputs = []
    errors = []
    for frame in case.frames:
        messages = [types.build_message(message_type, fields) for _, message_type, fields in case.build_messages(frame)]
        infos = messages[: len(frame.infos)] or infos
        image, secondary_image, *_ = [*messages[len(frame.infos) :], None]
        try:
            rectified = is_rectified(config.rectified, "") or case.is_rectified
            tracker.camera = parse_camera_infos(infos, rectified) if infos else None
        except InputError as error:
            tracker.camera = None
            errors.append(str(error))
        try:
            capture = Capture(
                frame.stamp_ns,
                image,
                frame_id=FRAME_ID,
                secondary_image=secondary_image,
                depth_unit_m=config.depth_unit_m,
            )
            result = tracker.track(stamp_ns=frame.stamp_ns, **capture.decode_images(case.sensor))
            outputs.append(types.build_message(types.MATCHES, result_messages.build_matches_fields(result, FRAME_ID)))
        except InputError as error:
            outputs.append(None)
            errors.append(str(error))
    return outputs, " ".join(errors)


def run_eval(case, directory, capsys):
    """Return (outputs, error_output) like `run_library`. `outputs` is None if eval rejects the whole recording."""
    messages = [message for frame in case.frames for message in case.build_messages(frame)]
    entries = [(f"/{topic}", message_type, i, fields) for i, (topic, message_type, fields) in enumerate(messages)]
    bag = clips.write_bag(directory / "bag", entries)
    options = [
        f"--{name.replace('_', '-')}={value}" for name, value in (case.settings | {"sensor": case.sensor}).items()
    ]
    output_directory = directory / "out"
    exit_status = main(["eval", str(bag), "--out", str(output_directory), "--bag", *options])
    error_output = capsys.readouterr().err
    if not output_directory.exists():
        assert exit_status == 1
        return None, error_output
    assert exit_status == bool(json.loads((output_directory / "metrics.json").read_text())["problems"])
    recorded = (message for _, message in Bag(output_directory / "xfeat_bag").read_messages(["/xfeat/matches"]))
    with (output_directory / "frames.csv").open() as file:
        return [None if row["state"] == "DROPPED" else next(recorded) for row in csv.DictReader(file)], error_output
