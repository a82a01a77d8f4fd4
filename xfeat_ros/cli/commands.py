"""The `match`, `compare`, `convert`, `topics` and `upgrade` commands. Each function returns the exit status."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import cv2

from xfeat_ros.cli.options import (
    build_read_options,
    build_topic_options,
    collect_settings,
    list_input_paths,
    parse_body_from_camera,
)
from xfeat_ros.cli.progress import collect_stop_signals, compile_kernels, report_problems, run_with_progress
from xfeat_ros.estimation.uncalibrated import find_epipolar_inliers
from xfeat_ros.evaluation import comparison
from xfeat_ros.evaluation.results import REPORT_NAME
from xfeat_ros.evaluation.summary import format_table
from xfeat_ros.io.bags import topics, types, writer
from xfeat_ros.io.bags.camera import BagCamera
from xfeat_ros.io.bags.pose_topic import read_pose_topic, split_bag_topic
from xfeat_ros.io.bags.reader import Bag, is_bag
from xfeat_ros.io.bags.topic_selection import select_topics
from xfeat_ros.io.bags.upgrade import write_upgraded_bag
from xfeat_ros.io.images import decode_image, read_image_file
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.io.staging import check_replaceable, stage_outputs
from xfeat_ros.io.trajectory import Trajectory
from xfeat_ros.io.trajectory_files import read_trajectory
from xfeat_ros.matching.matcher import Matcher
from xfeat_ros.outputs.drawing import draw_pair
from xfeat_ros.utils.errors import InputError, escape_unprintable


def run_match(args: Namespace) -> int:
    """Match the two files in `args.images`, and draw the matches to `args.out`."""
    settings = collect_settings(args)
    with ExitStack() as stack:
        staged_file = stack.enter_context(_stage_file(args.out, list_input_paths(args, settings), args.overwrite))
        if args.out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise InputError(f"--out must end in .png or .jpg, not {args.out.name}")
        images = []
        for path in args.images:
            try:
                images.append(decode_image(read_image_file(path)))
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        matcher = Matcher(**settings)
        compile_kernels(stack)
        first, second = map(matcher.extract, images)
        matches = matcher.match(first, second)
        inliers = find_epipolar_inliers(matches.keyframe_points, matches.points, second.image.pixel_size)
        caption = (
            f"{matcher.config.mode}, {matcher.config.matcher}: {len(first.features)} and {len(second.features)} "
            f"features, {len(matches)} matches, {inliers.sum()} fit one motion"
        )
        drawing = draw_pair(images[0], images[1], matches, inliers, caption)
        staged_file.write_bytes(cv2.imencode(args.out.suffix, drawing)[1].tobytes())
    print(f"{caption}\nImage: {args.out}")
    return 0


def run_compare(args: Namespace) -> int:
    """Print a table of `args.runs`. Also write an HTML page if `args.out` is set or an entry is not a run."""
    output_path = args.out or (None if all(map(comparison.is_run, args.runs)) else Path("comparison.html"))
    if output_path and output_path.exists() and output_path.suffix != ".html":
        raise InputError(f"{output_path} exists and is not an .html page. Choose another --out")
    run_directories = [comparison.get_run_directory(run) for run in args.runs if comparison.is_run(run)]
    # A page inside a run's directory is an earlier comparison, unless it is that run's report.
    inputs = list_input_paths(args, {}) + [directory / REPORT_NAME for directory in run_directories]
    with (
        _stage_file(output_path, inputs, args.overwrite, lambda _: True)
        if output_path
        else nullcontext() as staged_file
    ):
        result = comparison.compare_entries(
            args.runs,
            _read_ground_truth(args.ground_truth),
            parse_body_from_camera(args),
            should_plot=output_path is not None,
        )
        print(format_table(result.rows), *map(escape_unprintable, result.remarks), sep="\n")
        if staged_file:
            staged_file.write_bytes(result.render_html().encode(errors="replace"))
    if output_path:
        print(f"Page: {output_path}")
    return 0


def _read_ground_truth(source: Path | None) -> Trajectory | None:
    """Read the ground truth from a trajectory file, a recording or BAG:TOPIC. Return None if `source` is None."""
    if source and not source.exists() and (bag_topic := split_bag_topic(source)):
        return read_pose_topic(*bag_topic, ReadOptions())
    if source is None or not (source.is_dir() or is_bag(source)):
        return read_trajectory(source) if source else None
    if (truth := open_recording(source, ReadOptions(sensor="mono")).truth) is None:
        raise InputError(f"{source} has no ground truth")
    return truth


def run_convert(args: Namespace) -> int:
    """Write the recording `args.input` as the ROS 2 bag `args.out`."""
    options = build_read_options(args)
    problems: list[str] = []
    with ExitStack() as signal_handlers, _stage_bag(args) as staged_bag:
        recording = open_recording(args.input, options)
        stop_signals = signal_handlers.enter_context(collect_stop_signals())
        steps = writer.write_recording(recording, staged_bag, args.storage, args.raw, problems)
        if not run_with_progress(steps, recording.length, stop_signals, problems):
            raise InputError(f"No frame could be converted. {' '.join(problems[:1])}".strip())
    print(f"Bag: {args.out}")
    return report_problems(problems + recording.problems)


def run_topics(args: Namespace) -> int:
    """Print, as JSON, the topics of the bag `args.input` that a replay needs."""
    if not args.input.exists() or not is_bag(args.input):
        raise InputError(f"{args.input} is not a bag")
    bag = Bag(args.input)
    select_topics(bag, replace(build_topic_options(args), ground_truth="none"))
    camera = BagCamera(bag, build_topic_options(args))
    sensor = camera.sensor
    streams = camera.streams
    if streams.calibration_error and not streams.info_topics:
        raise InputError(streams.calibration_error)
    selected = {"sensor": sensor, "image": streams.image_topic, "camera_info": streams.info_topics[0]}
    if sensor == "stereo":
        selected |= {"right": streams.secondary_topic, "right_camera_info": streams.info_topics[1]}
    if sensor == "rgbd":
        selected |= {"depth": streams.secondary_topic}
    for name, message_type in (("imu", types.IMU), ("accelerometer", types.IMU), ("wheel_odom", types.ODOMETRY)):
        if requested_topic := collect_settings(args).get(f"{name}_topic"):
            option = f"--{name.replace('_', '-')}-topic"
            selected[name] = topics.select_topic(bag, [message_type], message_type, option, requested_topic)
    truth_topics = [
        topic
        for topic in topics.list_pose_topics(bag) + bag.list_topics(types.TRANSFORMS)
        if topic not in selected.values()
    ]
    print(json.dumps(selected | {"ground_truth": sorted(truth_topics)}))
    return 0


def run_upgrade(args: Namespace) -> int:
    """Copy the bag `args.input` to `args.out`, converting `Features` messages to the current definition."""
    if not args.input.exists() or not is_bag(args.input) or args.input.suffix == ".bag":
        raise InputError(f"{args.input} is not a ROS 2 bag")
    problems: list[str] = []
    with collect_stop_signals() as stop_signals, _stage_bag(args) as staged_bag:
        run_with_progress(write_upgraded_bag(args.input, staged_bag, args.storage), None, stop_signals, problems)
        if stop_signals:
            raise KeyboardInterrupt
    print(f"Bag: {args.out}")
    return 0


@contextmanager
def _stage_file(
    output: Path, inputs: list[Path], overwrite: bool, is_earlier_output: Callable[[Path], bool] = lambda _: False
) -> Iterator[Path]:
    """Yield the path to write, which is renamed to `output` on success."""
    with stage_outputs([output], inputs, is_earlier_output) as staging_directory:
        check_replaceable(output, overwrite)
        yield staging_directory / output.name
        (staging_directory / output.name).replace(output)


@contextmanager
def _stage_bag(args: Namespace) -> Iterator[Path]:
    """Yield the bag path to write, which is renamed to `args.out` on success. `args.out` must not exist."""
    if os.path.lexists(args.out):
        raise InputError(f"{args.out} exists. Choose another --out")
    with _stage_file(args.out, list_input_paths(args, {}), overwrite=False) as staged_bag:
        yield staged_bag
