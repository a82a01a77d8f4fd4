"""Constants and helpers that the `*_tables` modules share."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from baselines import BASELINES
from tracking import TRACKER_NAME, Trial, TrialResult, run_trial

CLIPS = ("new_tsukuba", "euroc_mh01", "kitti_06", "kitti_raw_0005", "tum_fr1_rpy", "tum_fr3_cabinet")
POSE_DATASETS = ("scannet_pairs", "scannet_1500", "megadepth_1500")  # each used if the data directory has it
START_FRAMES = (0, 2, 4, 6, 8)
SHORT_TRIAL_FRAME_COUNT = 60
Rows = Iterator[list[str]]  # a table's header, then its rows


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Return `function(*arguments)` from a new process, since thread settings and peak memory are process-wide."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *arguments).result()


def run_all_front_ends(trial: Trial) -> dict[str, TrialResult]:
    """Return the results by name of the tracker, and of each baseline with the tracker's keyframes."""
    results = {TRACKER_NAME: run_in_subprocess(run_trial, trial, TRACKER_NAME)}
    for name in BASELINES:
        results[name] = run_in_subprocess(run_trial, trial, name, results[TRACKER_NAME].keyframe_indices)
    return results


def format_rotation_percentiles(result: TrialResult) -> str:
    """Return the median and the 95th percentile of the rotation error in degrees, as a table cell."""
    return "{:.3f} / {:.2f}".format(*np.nanpercentile(result.rotation_errors_deg, [50, 95]))


def format_settings(settings: dict[str, object]) -> str:
    return "".join(f"`{name}: {value}`" for name, value in settings.items()) or "defaults"
