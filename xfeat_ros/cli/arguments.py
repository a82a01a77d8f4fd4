"""The argument parser of `xfeat-ros` and its subcommands."""

import argparse
from pathlib import Path

from xfeat_ros.cli import commands, doctor, evaluate, train
from xfeat_ros.cli.options import (
    add_auxiliary_sensor_options,
    add_extrinsics_option,
    add_input_options,
    add_matcher_options,
    add_odometry_options,
    add_setting_options,
    add_topic_options,
    add_training_options,
)
from xfeat_ros.evaluation.results import BAG_NAME, COLMAP_NAME, VIDEO_NAME
from xfeat_ros.io.bags.writer import STORAGE_PLUGINS

INPUT_HELP = "a ROS 2 or ROS 1 bag; a data set's directory; or a video or image directory with --calibration"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xfeat-ros", description="Evaluate the xfeat_ros tracker on recordings, and train its network."
    )
    add_command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser

    eval_parser = add_command("eval", help="track a recording, or score recorded Matches, and write a report")
    eval_parser.set_defaults(command=evaluate.run_eval)
    eval_parser.add_argument("input", type=Path, metavar="INPUT", help=INPUT_HELP)
    eval_parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the directory for the results")
    eval_parser.add_argument("--overwrite", action="store_true", help="replace earlier results, and --save-map")
    eval_parser.add_argument("--video", action="store_true", help=f"also write {VIDEO_NAME}")
    eval_parser.add_argument("--bag", action="store_true", help=f"also write the /xfeat topics and TF as {BAG_NAME}/")
    eval_parser.add_argument(
        "--colmap", action="store_true", help=f"also write the keyframes and landmarks as {COLMAP_NAME}/"
    )
    eval_parser.add_argument("--save-map", type=Path, metavar="FILE", help="close loops, and save the map")
    eval_parser.add_argument(
        "--map", type=Path, metavar="FILE", help="localise in this map; with --save-map, extend it"
    )
    eval_parser.add_argument(
        "--matches-topic", default="", metavar="TOPIC", help="score this topic even if the bag has images"
    )
    add_input_options(eval_parser)
    add_auxiliary_sensor_options(eval_parser)
    add_setting_options(eval_parser)
    add_odometry_options(eval_parser)

    match_parser = add_command("match", help="match two images, and draw the result")
    match_parser.set_defaults(command=commands.run_match)
    match_parser.add_argument("images", type=Path, nargs=2, metavar="IMAGE")
    match_parser.add_argument(
        "--out", type=Path, default=Path("matches.png"), metavar="FILE", help="the output image (matches.png)"
    )
    match_parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_matcher_options(match_parser)

    compare_parser = add_command("compare", help="compare runs and other systems' trajectories")
    compare_parser.set_defaults(command=commands.run_compare)
    compare_parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a directory of results, a trajectory file, or BAG:TOPIC"
    )
    compare_parser.add_argument(
        "--out", type=Path, metavar="FILE", help="an HTML page with the paths (comparison.html, if a file is given)"
    )
    compare_parser.add_argument("--overwrite", action="store_true", help="replace that page")
    compare_parser.add_argument(
        "--ground-truth", type=Path, metavar="SOURCE", help="a file, a recording or BAG:TOPIC; else the first run's"
    )
    add_extrinsics_option(compare_parser.add_argument, "the frame whose path the trajectory files hold")

    convert_parser = add_command("convert", help="convert a recording's images and ground truth to a ROS 2 bag")
    convert_parser.set_defaults(command=commands.run_convert)
    convert_parser.add_argument("input", type=Path, metavar="INPUT", help=INPUT_HELP)
    convert_parser.add_argument("--raw", action="store_true", help="write Image, even for JPEG and PNG files")
    add_input_options(convert_parser)

    upgrade_parser = add_command("upgrade", help="copy a bag, converting Features to the current definition")
    upgrade_parser.set_defaults(command=commands.run_upgrade)
    upgrade_parser.add_argument("input", type=Path, metavar="BAG")
    for subparser in (convert_parser, upgrade_parser):
        subparser.add_argument(
            "--out", type=Path, required=True, metavar="BAG", help="a directory that does not exist yet"
        )
        subparser.add_argument("--storage", choices=list(STORAGE_PLUGINS), default="mcap")

    topics_parser = add_command("topics", help="print, as JSON, the topics that a replay of a bag needs")
    topics_parser.set_defaults(command=commands.run_topics)
    topics_parser.add_argument("input", type=Path, metavar="BAG")
    topics_parser.add_argument(
        "--params-file", type=Path, metavar="FILE", help="the node's parameter file, for `sensor`"
    )
    topics_parser.add_argument("--imu-topic", metavar="TOPIC")
    topics_parser.add_argument("--accelerometer-topic", metavar="TOPIC")
    topics_parser.add_argument("--wheel-odom-topic", metavar="TOPIC")
    add_topic_options(topics_parser)

    train_parser = add_command("train", help="train a network, or fine-tune one on your own images")
    train_parser.set_defaults(command=train.run_train)
    train_parser.add_argument(
        "inputs",
        type=Path,
        nargs="*",
        metavar="INPUT",
        help="bags, videos or directories; by default, procedural images are used",
    )
    train_parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the weights, such as mine.npz")
    train_parser.add_argument(
        "--overwrite", action="store_true", help="replace that file, and restart an interrupted run"
    )
    train_parser.add_argument("--image-topic", default="", metavar="TOPIC", help="required if a bag has several")
    add_training_options(train_parser)

    add_command("doctor", help="check the installation and its speed").set_defaults(
        command=lambda _: doctor.check_installation()
    )
    return parser
