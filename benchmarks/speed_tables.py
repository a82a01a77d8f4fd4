"""Tables of the tracker's frame time by stage, image size and settings."""

from pathlib import Path

import gpu
import scaling
import stages
import tracking
from baselines import BASELINES
from scaling import CLIPS_BY_SENSOR
from tables import (
    CLIPS,
    SHORT_TRIAL_FRAME_COUNT,
    Rows,
    format_rotation_percentiles,
    format_settings,
    run_all_front_ends,
    run_in_subprocess,
)
from tracking import TRACKER_NAME, Trial


def report_stage_times(data_directory: Path) -> Rows:
    yield ["Stage (ms)", *CLIPS_BY_SENSOR]
    columns = [run_in_subprocess(stages.measure_stage_times_ms, data_directory, sensor) for sensor in CLIPS_BY_SENSOR]
    for stage in columns[0]:
        yield [stage, *(f"{times_ms[stage]:.1f}" for times_ms in columns)]


def compare_front_ends_by_size(data_directory: Path) -> Rows:
    yield ["Image", "Keypoints", TRACKER_NAME, *BASELINES]
    cases = [((640, 480), keypoint_count) for keypoint_count in (512, 1024, 4096)]
    cases += [(size, 1024) for size in ((320, 240), (1280, 960), (1920, 1440))]
    for size, keypoint_count in cases:
        trial = Trial(data_directory / CLIPS[0], {"max_keypoints": keypoint_count}, size, SHORT_TRIAL_FRAME_COUNT)
        cells = [
            "**{:.1f}** ({:.1f}, {:.1f}, {:.1f})".format(result.total_ms, *result.stage_times_ms)
            for result in run_all_front_ends(trial).values()
        ]
        yield ["{}x{}".format(*size), str(keypoint_count), *cells]


def report_time_scaling(data_directory: Path) -> Rows:
    yield ["Width", "Setting", *CLIPS_BY_SENSOR]
    variants = [{"max_keypoints": keypoint_count} for keypoint_count in (256, 4096, 8192)]
    variants += [{"mode": "semi_dense"}, {"mode": "auto"}, {"threads": 1}]
    for width, settings in [(width, {}) for width in (320, 0, 1920, 3840)] + [(0, variant) for variant in variants]:
        columns = (
            run_in_subprocess(scaling.measure_frame_times_ms, data_directory, sensor, width, settings)
            for sensor in CLIPS_BY_SENSOR
        )
        cells = (f"{median_ms:.1f} / {max_ms:.0f}" for median_ms, max_ms in columns)
        yield [str(width or "own"), format_settings(settings), *cells]


def compare_settings(data_directory: Path) -> Rows:
    yield ["Setting", "ms", "CPU ms", "Rotation p50 / p95 (°)"]
    for settings in (
        {"mode": "semi_dense"},
        {"max_keypoints": 4096},
        {"precision": "fp32"},
        {"backend": "torch"},
        {"threads": 1},
        {"max_pixels": 200_000},
        {"matcher": "lighterglue"},
    ):
        result = run_in_subprocess(tracking.run_trial, Trial(data_directory / CLIPS[0], settings), TRACKER_NAME)
        yield [
            format_settings(settings),
            f"{result.total_ms:.1f}",
            f"{result.cpu_ms:.0f}",
            format_rotation_percentiles(result),
        ]


def compare_cuda_with_openvino(_: Path) -> Rows:
    return gpu.generate_rows()


SECTIONS = {
    "profile": report_stage_times,
    "sizes": compare_front_ends_by_size,
    "growth": report_time_scaling,
    "settings": compare_settings,
    "cuda": compare_cuda_with_openvino,
}
