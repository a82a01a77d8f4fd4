"""The `eval` command."""

from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from xfeat_ros.cli.maps import finish_map_run, start_map_run
from xfeat_ros.cli.options import build_read_options, collect_settings, list_input_paths
from xfeat_ros.cli.progress import collect_stop_signals, compile_kernels, report_results, run_with_progress
from xfeat_ros.cli.references import find_bag_references, find_dataset_references, list_camera_topics
from xfeat_ros.evaluation.log import RunLog
from xfeat_ros.evaluation.map_run import MapRun
from xfeat_ros.evaluation.metrics import Metrics
from xfeat_ros.evaluation.replay import (
    AlreadyRectifiedError,
    Sink,
    log_recorded_matches,
    log_unusable_sensors,
    track_frames,
)
from xfeat_ros.evaluation.results import BAG_NAME, COLMAP_NAME, MAP_TRAJECTORY_NAME, VIDEO_NAME, write_results
from xfeat_ros.evaluation.results_directory import stage_results
from xfeat_ros.evaluation.sinks import BagSink, VideoSink
from xfeat_ros.io.bags import topics, types
from xfeat_ros.io.bags.camera import BagCamera
from xfeat_ros.io.bags.ground_truth import find_ground_truth
from xfeat_ros.io.bags.reader import Bag, is_bag
from xfeat_ros.io.bags.topic_selection import select_topics
from xfeat_ros.io.bags.transforms import TransformTree
from xfeat_ros.io.bags.writer import BagWriter
from xfeat_ros.io.calibration import read_calibration
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.io.recording import ReadOptions, RecordedFrame, Recording
from xfeat_ros.io.rectified_check import RECTIFIED_IMAGES_NOTICE
from xfeat_ros.outputs.extrinsics import BaseExtrinsics
from xfeat_ros.outputs.reconstruction import Reconstruction
from xfeat_ros.ros.config import MapConfig, NodeConfig
from xfeat_ros.tracking.result import TrackResult
from xfeat_ros.tracking.tracker import Tracker
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.errors import InputError

SENSOR_TOPIC_NAMES = ("imu_topic", "accelerometer_topic", "wheel_odom_topic")


def run_eval(args: Namespace) -> int:
    """Evaluate `args.input`, write the results to `args.out`, and return the exit status."""
    # The node's map is neither opened nor replaced unless an option names it.
    config = replace(NodeConfig(**collect_settings(args)), **asdict(MapConfig()))
    options = build_read_options(args)
    try:
        metrics = _evaluate_input(args, config, options, [])
    except AlreadyRectifiedError:
        notes = [f"{RECTIFIED_IMAGES_NOTICE} Set --rectified to true or false to skip this detection."]
        metrics = _evaluate_input(args, replace(config, rectified="true"), replace(options, rectified="true"), notes)
    return report_results(metrics, args.out)


def _evaluate_input(args: Namespace, config: NodeConfig, options: ReadOptions, notes: list[str]) -> Metrics:
    """Track or score `args.input`, write the results, and return the metrics. `notes` precede the input's notes."""
    inputs = list_input_paths(args, asdict(config))
    optional_names = [
        name
        for name, is_enabled in ((VIDEO_NAME, args.video), (BAG_NAME, args.bag), (COLMAP_NAME, args.colmap))
        if is_enabled
    ]
    optional_names += [MAP_TRAJECTORY_NAME] if args.map or args.save_map else []
    with ExitStack() as signal_handlers, ExitStack() as outputs:  # The handlers stay until the results are renamed.
        staging_directory = outputs.enter_context(stage_results(args.out, inputs, args.overwrite, optional_names))
        bag = Bag(args.input) if args.input.exists() and is_bag(args.input) else None
        if bag and (args.matches_topic or (bag.list_topics([types.MATCHES]) and not topics.list_camera_topics(bag))):
            return _score_recorded_matches(args, config, bag, options, staging_directory, signal_handlers)
        recording, log = _open_input(args.input, bag, options, config.base_frame)
        log.notes[:0] = notes
        sensor_topics = {name: log.topics[name] for name in SENSOR_TOPIC_NAMES if name in log.topics}
        config = NodeConfig.from_mapping(asdict(config) | sensor_topics | {"sensor": recording.sensor})
        imu = (
            config.build_imu(recording.auxiliary_sensors.imu.camera_from_imu)
            if recording.auxiliary_sensors.imu
            else None
        )
        map_run = start_map_run(args, config, log, bool(imu or recording.auxiliary_sensors.wheels))
        tracker = Tracker(None, config, imu)
        compile_kernels(outputs)
        stop_signals = signal_handlers.enter_context(collect_stop_signals())
        _track_recording(args, config, tracker, recording, log, staging_directory, stop_signals, map_run)
        return write_results(staging_directory, log, str(args.input), asdict(config), tracker.backend, map_run)


def _open_input(path: Path, bag: Bag | None, options: ReadOptions, base_frame: str) -> tuple[Recording, RunLog]:
    """Return the recording, and an empty log with its ground truth, reference sensors and topics."""
    if bag is None:
        recording = open_recording(path, options)
        return recording, RunLog(recording.truth, [*recording.notes], find_dataset_references(path, options, recording))
    sensor_topics = select_topics(bag, options)
    camera = BagCamera(bag, options)
    recording = camera.open()
    selected_topics = list_camera_topics(camera) | sensor_topics
    references, notes = find_bag_references(bag, options, recording, selected_topics, base_frame)
    return recording, RunLog(recording.truth, notes + recording.notes, references, selected_topics)


def _track_recording(
    args: Namespace,
    config: NodeConfig,
    tracker: Tracker,
    recording: Recording,
    log: RunLog,
    staging_directory: Path,
    stop_signals: list[int],
    map_run: MapRun | None,
) -> None:
    """Track all frames into `log`, and write the requested video, bag and COLMAP model to `staging_directory`."""
    reconstruction = Reconstruction(staging_directory / COLMAP_NAME)

    def add_colmap_keyframe(_: RecordedFrame, image: Array, result: TrackResult) -> None:
        if result.is_keyframe and (snapshot := tracker.snapshot()):
            reconstruction.add_keyframe(image, result, snapshot)

    with ExitStack() as stack:
        sinks: list[Sink] = [add_colmap_keyframe] if args.colmap else []
        sinks += [map_run] if map_run else []
        if args.video:
            sinks.append(stack.enter_context(closing(VideoSink(staging_directory / VIDEO_NAME, log.problems))))
        if args.bag:
            bag_writer = stack.enter_context(closing(BagWriter(staging_directory / BAG_NAME, recording.truth)))
            has_imu_extrinsics_from_tf = is_bag(args.input) and not (config.imu_calibration or args.calibration)
            base_extrinsics, camera_extrinsics = (
                BaseExtrinsics(recording.tf, frame_id, has_imu_extrinsics_from_tf)
                for frame_id in (config.base_frame, "")
            )
            sinks.append(BagSink(bag_writer, base_extrinsics, camera_extrinsics, config.odom_frame, config.planar, log))
        run_with_progress(track_frames(recording, tracker, log, sinks), recording.length, stop_signals, log.problems)
    if map_run:
        finish_map_run(args, map_run, log)
    if args.colmap:
        corrected_poses = map_run.get_adjusted_keyframe_poses() if map_run and args.save_map else {}
        if note := reconstruction.write(corrected_poses):
            log.notes.append(note)
        else:
            log.problems.append("There is no COLMAP model, because no landmark has both a depth and two views.")
    log.problems += recording.problems
    log_unusable_sensors(recording.auxiliary_sensors, asdict(config), log)


def _score_recorded_matches(
    args: Namespace,
    config: NodeConfig,
    bag: Bag,
    options: ReadOptions,
    staging_directory: Path,
    signal_handlers: ExitStack,
) -> Metrics:
    """Score the `Matches` messages in `bag` without running the tracker, write the results, and return the metrics."""
    has_settings = replace(config, queue_frames=False, optical_frame="auto") != NodeConfig()
    if args.video or args.bag or args.colmap or args.map or args.save_map or args.imu or args.wheels or has_settings:
        raise InputError(
            f"{bag.path} is scored from its recorded Matches, so settings, --video, --bag and --colmap cannot apply"
            ", and neither can --map and --save-map"
        )
    topic = topics.select_topic(bag, [types.MATCHES], "Matches", "--matches-topic", args.matches_topic)
    first_message = bag.read_first_message(topic)
    calibration_path = options.calibration
    image_size = (first_message.width, first_message.height)
    calibration = read_calibration(calibration_path, image_size=lambda: image_size) if calibration_path else None
    truth, note = find_ground_truth(bag, first_message.header.frame_id, options, calibration, TransformTree(bag))
    log = RunLog(truth, [f"Scored from the messages on {topic}; the tracker did not run.", note])
    messages = (message for _, message in bag.read_messages([topic]))
    stop_signals = signal_handlers.enter_context(collect_stop_signals())
    run_with_progress(log_recorded_matches(messages, log), bag.message_counts[topic], stop_signals, log.problems)
    return write_results(staging_directory, log, str(args.input), None, None)
