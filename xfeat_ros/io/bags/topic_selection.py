"""Selects all of a run's topics in one pass, so that every ambiguity is reported in one message."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from xfeat_ros.io.bags import topics
from xfeat_ros.io.bags.camera import BagCamera
from xfeat_ros.io.bags.reader import Bag
from xfeat_ros.io.recording import ReadOptions
from xfeat_ros.utils.errors import InputError


def select_topics(bag: Bag, options: ReadOptions) -> dict[str, str]:
    """Return the IMU, wheel odometry and ground truth topics selected by `options`, keyed by option name.

    Raise one `InputError` that lists every ambiguous selection, including the camera's. Other errors are left to the
    readers, which know whether a missing topic matters.
    """
    selected: dict[str, str] = {}
    ambiguities: dict[str, topics.AmbiguousTopicError] = {}

    def run_selector(select: Callable[[], object]) -> list[str]:
        """Return the selected topic or, if ambiguous, the candidates."""
        try:
            return [str(select())]
        except topics.AmbiguousTopicError as error:
            ambiguities.setdefault(error.option, error)
            return error.candidates
        except InputError:
            return []

    for image_topic in run_selector(partial(topics.select_image_topic, bag, options.image_topic)):
        if not options.calibration:
            run_selector(partial(topics.select_info_topic, bag, image_topic, options.camera_info_topic))
        if options.sensor == "rgbd":  # Which depth topics are usable depends on their frames and calibrations.
            run_selector(partial(BagCamera, bag, replace(options, image_topic=image_topic)))
    if options.imu:
        run_selector(lambda: selected.update(topics.select_imu_topics(bag, options)))
    wheel_topics = run_selector(partial(topics.select_wheel_topic, bag, options)) if options.wheels else []
    if wheel_topics:
        selected["wheel_odom_topic"] = wheel_topics[0]
    source = options.ground_truth
    if not (source == "none" or (source and source not in bag.message_types and Path(source).exists())):
        candidates = [topic for topic in topics.list_pose_topics(bag) if [topic] != wheel_topics]
        # An ambiguous choice of wheel odometry will take one of the candidates.
        if source or len(candidates) > (2 if len(wheel_topics) > 1 else 0):
            selected["ground_truth"] = "".join(
                run_selector(partial(topics.select_ground_truth_topic, bag, source, candidates))
            )
    if ambiguities:
        raise InputError(f"{bag.path} has " + ". It also has ".join(error.detail for error in ambiguities.values()))
    return {name: topic for name, topic in selected.items() if topic}
