"""Plays a clip through the node over DDS, and reports on what the node publishes."""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import cv2
import rclpy
import yaml
from rclpy.signals import SignalHandlerOptions

from xfeat_ros.cli.options import (
    add_input_options,
    add_setting_options,
    build_read_options,
    collect_settings,
    list_input_paths,
)
from xfeat_ros.cli.progress import collect_stop_signals, compile_kernels, report_results, run_with_progress
from xfeat_ros.evaluation.log import DROPPED, RunLog
from xfeat_ros.evaluation.report import draw_report_frame
from xfeat_ros.evaluation.results import TRACKS_IMAGE_NAME, write_results
from xfeat_ros.evaluation.results_directory import stage_results
from xfeat_ros.evaluation.scene import render_recording
from xfeat_ros.io.bags.reader import is_bag
from xfeat_ros.io.inputs import open_recording
from xfeat_ros.playback.player import LivePlayer, preload_frames, validate_frames
from xfeat_ros.playback.sandbox import isolate_process, run_node_process
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.transport import build_profile_environment


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("clip", nargs="?", type=Path, help="any input of xfeat-ros eval (default: a rendered scene)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="output directory (demo_output/<date and time>)")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results in that directory")
    parser.add_argument("--queue-frames", action=argparse.BooleanOptionalAction, help="on by default only for a bag")
    add_input_options(parser)
    add_setting_options(parser)
    args = parser.parse_args()
    output_directory = args.out or Path("demo_output", time.strftime("%Y%m%d_%H%M%S"))
    options = build_read_options(args)
    if not options.sensor and not find_spec("message_filters"):  # The node cannot pair images without it.
        options = replace(options, sensor="mono")

    with ExitStack() as stack:
        input_paths = list_input_paths(args, collect_settings(args))
        staging_directory = stack.enter_context(
            stage_results(output_directory, input_paths, args.overwrite, [TRACKS_IMAGE_NAME])
        )
        params_file = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        recording = (
            open_recording(args.clip, options) if args.clip else render_recording(sensor=options.sensor or "mono")
        )
        is_bag_replay = args.clip is not None and is_bag(args.clip)
        config = NodeConfig.from_mapping({"base_frame": ""} | collect_settings(args) | {"sensor": recording.sensor})
        if is_bag_replay and args.queue_frames is None:
            config = replace(config, queue_frames=True)
        # Decompressed depth is in metres.
        config = config if is_bag_replay else replace(config, depth_unit_m=0)
        yaml.safe_dump({"/**": {"ros__parameters": asdict(config)}}, params_file)
        params_file.flush()
        log = RunLog(recording.truth, recording.notes)
        compile_kernels(stack)
        isolate_process()
        os.environ.update(build_profile_environment("fastdds_replay.xml"))
        with run_node_process(["--params-file", params_file.name]) as process:
            os.environ.update(build_profile_environment("fastdds_replay_player.xml"))
            rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
            player = LivePlayer(process, log, config.sensor, config.queue_frames)
            frames = preload_frames(validate_frames(recording.frames, config.sensor, raw=not is_bag_replay))
            with collect_stop_signals() as stop_signals:
                run_with_progress(player.play(frames, stop_signals), recording.length, stop_signals, log.problems)
                player.wait_for_results()
        log.problems += recording.problems
        metrics = write_results(
            staging_directory, log, str(args.clip or "a rendered scene"), asdict(config), player.backend
        )
        if log.report_frames:
            cv2.imwrite(str(staging_directory / TRACKS_IMAGE_NAME), draw_report_frame(log.report_frames[-1]))
    processed_count = int((log.rows["state"] != DROPPED).sum())
    print(
        f"The node processed {processed_count} of {len(log)} frames ({processed_count / len(log):.1%}), "
        f"at {player.rate_hz:.1f} Hz."
    )
    print(
        f"Image of the tracks: {output_directory / TRACKS_IMAGE_NAME}"
        if log.report_frames
        else "No frame had tracks to draw."
    )
    return report_results(metrics, output_directory)
