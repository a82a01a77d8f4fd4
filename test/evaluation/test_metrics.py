import numpy as np
import pytest
from evo.core import metrics as evo
from evo.core.trajectory import PosePath3D

from xfeat_ros import State
from xfeat_ros.evaluation import paths
from xfeat_ros.evaluation.findings import list_findings
from xfeat_ros.evaluation.log import FrameRecord, RunLog
from xfeat_ros.evaluation.metrics import compute_auc, compute_metrics
from xfeat_ros.evaluation.report import render_report
from xfeat_ros.evaluation.scene import build_pose, compute_walk_pose
from xfeat_ros.io.trajectory import Trajectory

PERIOD_NS = 10**8


def simulate_drift(truth, seed):
    """Return `truth` (N, 4, 4) relative to its first pose, with noise of 1 cm and 0.2 degrees in every step."""
    rng = np.random.default_rng(seed)
    path = [np.eye(4)]
    for step in np.linalg.inv(truth[:-1]) @ truth[1:]:
        path.append(path[-1] @ step @ build_pose(rng.normal(0, 0.01, 3), rng.normal(0, 0.2, 3)))
    return np.array(path)


def build_log(path, truth, metric=True, lost_indices=(), get_track_ids=lambda index: [], covariance=None):
    """Return a `RunLog` of `path`, in which every frame that is not lost is the next frame's keyframe."""
    log = RunLog(Trajectory.from_poses(np.arange(len(truth)) * PERIOD_NS, truth), [])
    keyframe_index = None
    for index, pose in enumerate(path):
        state = State.LOST if index in lost_indices else State.TRACKING if index else State.INITIALIZING
        step = np.linalg.inv(path[keyframe_index]) @ pose if state is State.TRACKING else None
        track_ids = np.array(get_track_ids(index), int)
        reported_pose = None if index in lost_indices else pose
        points = np.zeros((len(track_ids), 2))
        frame = (
            index * PERIOD_NS,
            state,
            0,
            index not in lost_indices,
            keyframe_index and keyframe_index * PERIOD_NS,
            9,
            (64, 48),
        )
        log.add(
            FrameRecord(
                *frame,
                points,
                points,
                track_ids >= 0,
                track_ids,
                step,
                reported_pose,
                metric,
                {"total": index},
                covariance,
            )
        )
        keyframe_index = keyframe_index if index in lost_indices else index
    return log


@pytest.fixture(scope="module")
def truth():
    return np.array([compute_walk_pose(index / 10) for index in range(80)])


def compute_evo_rmse(metric, truth, path):
    metric.process_data((truth, path))
    return metric.get_statistic(evo.StatisticsType.rmse)


@pytest.mark.parametrize("seed", range(4))
def test_ate_rpe_and_relative_errors_agree_with_evo(truth, seed):
    path = simulate_drift(truth, seed)
    accuracy = compute_metrics(build_log(path, truth))["accuracy"]
    evo_path = PosePath3D(poses_se3=list(path))
    evo_truth = PosePath3D(poses_se3=list(truth))
    for name, relation in (
        ("rpe_m", evo.PoseRelation.translation_part),
        ("rpe_deg", evo.PoseRelation.rotation_angle_deg),
    ):
        assert accuracy[name] == pytest.approx(
            compute_evo_rmse(evo.RPE(relation, 10, evo.Unit.frames, all_pairs=True), evo_truth, evo_path)
        )
    steps = evo.RPE(evo.PoseRelation.rotation_angle_deg, 1, evo.Unit.frames)
    compute_evo_rmse(steps, evo_truth, evo_path)
    assert accuracy["rotation_error_deg"]["p50"] == pytest.approx(np.median(steps.error))
    evo_path.align(evo_truth)
    assert accuracy["ate_m"] == pytest.approx(
        compute_evo_rmse(evo.APE(evo.PoseRelation.translation_part), evo_truth, evo_path)
    )
    evo_path.align(evo_truth, correct_scale=True)
    assert paths.align_points(3 * path[:, :3, 3], truth[:, :3, 3], free_scale=True) == pytest.approx(
        evo_path.positions_xyz
    )


def test_kitti_drift_agrees_with_evo_and_with_a_known_scale_error():
    line = np.array([build_pose((0, 0, index * 1.0001)) for index in range(190)])
    path = simulate_drift(line, 0)
    steps = evo.RPE(evo.PoseRelation.translation_part, 100, evo.Unit.frames, all_pairs=True)
    compute_evo_rmse(steps, PosePath3D(poses_se3=list(line)), PosePath3D(poses_se3=list(path)))
    assert paths.compute_kitti_drift(path, line)[0] == pytest.approx(steps.error[::10].mean())
    line, scaled_line = (
        np.array([build_pose((0, 0, index * step)) for index in range(900)]) for step in (1.0001, 1.02)
    )
    assert paths.compute_kitti_drift(scaled_line, line) == pytest.approx((1.99, 0))
    assert np.isnan(paths.compute_kitti_drift(line[:50], line[:50])).all()


def test_auc_is_the_area_under_the_recall_curve():
    errors = np.r_[np.random.default_rng(0).exponential(4, 200), np.inf, np.inf]
    recall = [np.mean(errors <= limit) for limit in np.linspace(0, 10, 5001)]
    assert compute_auc(np.r_[errors, np.nan], 10) == pytest.approx(np.mean(recall), abs=1e-3)


def test_lost_frames_worsen_the_metrics(truth):
    path = np.linalg.inv(truth[0]) @ truth
    perfect, with_loss = (
        compute_metrics(build_log(path, truth, lost_indices=lost_indices)) for lost_indices in ((), range(60, 80))
    )
    assert (perfect["accuracy"]["auc"]["pose"]["5"], perfect["accuracy"]["ate_m"]) == pytest.approx((1, 0), abs=1e-6)
    assert with_loss["tracking"]["tracked_share"] == pytest.approx(59 / 79)
    assert with_loss["accuracy"]["auc"]["pose"]["5"] == pytest.approx(59 / 79)
    assert with_loss["accuracy"]["ate_m"] > 0.05


@pytest.mark.parametrize("metric", [True, False])
def test_losing_most_frames_improves_no_metric(truth, metric):
    path = simulate_drift(truth, 0)
    without_loss, with_loss = (
        compute_metrics(build_log(path, truth, metric, lost_indices))["accuracy"]
        for lost_indices in ((), range(26, 80))
    )
    for name in ("ate_scaled_m", "rpe_deg", "final_error_deg", *(("ate_m", "rpe_m", "final_error_m") * metric)):
        assert with_loss[name] > without_loss[name]
    assert with_loss["rotation_error_deg"]["p50"] is with_loss["direction_error_deg"]["p50"] is None
    assert all(with_loss["auc"][name]["5"] < areas["5"] for name, areas in without_loss["auc"].items())


def test_scale_error_appears_in_the_translation_errors_and_the_findings(truth):
    path = np.linalg.inv(truth[0]) @ truth
    path[:, :3, 3] *= 1.4
    log = build_log(path, truth)
    metrics = compute_metrics(log)
    accuracy = metrics["accuracy"]
    steps_m = np.linalg.norm(np.diff(truth[:, :3, 3], axis=0), axis=1)
    assert log.rows["translation_error_m"][1:] == pytest.approx(0.4 * steps_m)
    assert log.report_frames[0].index == 1 + steps_m.argmax()
    assert accuracy["final_error_m"] == pytest.approx(0.4 * np.linalg.norm(truth[-1, :3, 3] - truth[0, :3, 3]))
    assert accuracy["auc"]["pose"]["5"] < 0.6 < accuracy["auc"]["direction"]["5"]
    assert list_findings(metrics)[0].is_fault
    assert any("error of scale" in finding.text for finding in list_findings(metrics))
    assert not list_findings(compute_metrics(build_log(truth, truth)))[0].is_fault


@pytest.mark.parametrize("seed", range(5))
def test_pose_auc_never_exceeds_a_component_auc(truth, seed):
    stopping_truth = truth[np.minimum(np.arange(80), 10 + 10 * seed)]
    areas = compute_metrics(build_log(simulate_drift(stopping_truth, seed), stopping_truth, metric=bool(seed % 2)))[
        "accuracy"
    ]["auc"]
    assert all(
        areas["pose"][limit] <= area for areas_by_limit in areas.values() for limit, area in areas_by_limit.items()
    )


@pytest.mark.parametrize(("sigma_scale", "expected_range"), [(1, (0.9, 0.99)), (0.3, (0, 0.1)), (3, (1, 1))])
def test_the_covariance_is_scored(truth, sigma_scale, expected_range):
    long_truth = np.tile(truth, (5, 1, 1))
    sigmas = sigma_scale * np.repeat([0.01, np.radians(0.2)], 3)
    log = build_log(simulate_drift(long_truth, 0), long_truth, covariance=np.diag(sigmas**2))
    assert expected_range[0] <= compute_metrics(log)["accuracy"]["covariance"]["inside_95_share"] <= expected_range[1]
    assert log.rows["translation_bound_m"][1:] == pytest.approx(2.796 * sigmas[0], rel=1e-3)


def test_the_report_marks_a_loss_and_shows_the_frame_beside_its_keyframe(truth):
    log = build_log(truth, truth, lost_indices=range(30, 35))
    page = render_report(log, compute_metrics(log) | {"input": "", "settings": None, "backend": ""})
    assert all(text in page for text in ("This run had trouble", "</svg>start", "</svg>loss", "Frame 30: LOST"))
    assert log.report_frames[0].keyframe[0] == 29


def test_a_new_segment_starts_where_the_last_one_ended():
    poses = np.array(
        [build_pose(), build_pose((1, 0, 0), (0, 90, 0)), np.full((4, 4), np.nan), build_pose(), build_pose((0, 0, 2))]
    )
    assert paths.join_segments(poses, np.array([0, 0, 0, 1, 1]))[:, 0, 3] == pytest.approx([0, 1, 1, 1, 3])


def test_mono_run_has_no_scale_dependent_metrics(truth):
    accuracy = compute_metrics(build_log(simulate_drift(truth, 0), truth, metric=False))["accuracy"]
    assert accuracy["ate_m"] is accuracy["rpe_m"] is accuracy["kitti_drift_percent"] is None
    assert "no metric scale" in accuracy["ate_note"]


def test_ground_truth_of_another_frame_or_time_is_not_scored(truth):
    rotated_metrics = compute_metrics(build_log(simulate_drift(truth, 0), truth @ build_pose(rotation_deg=(0, 0, 90))))
    assert rotated_metrics["accuracy"] is None
    assert "--body-to-camera" in rotated_metrics["why_no_accuracy"]
    log = build_log(truth, truth)
    log.truth = Trajectory(log.truth.stamps_ns + 10**12, truth)
    assert "covers fewer than two" in compute_metrics(log)["why_no_accuracy"]


def test_track_length_counts_the_frames_that_observe_the_track(truth):
    log = build_log(truth[:5], truth, get_track_ids=lambda index: [[], [1, 2], [1, 3], [1, 3], [4]][index])
    assert log.track_lengths == {4: 1, 3: 1, 2: 2}


def test_report_escapes_text_and_its_size_is_bounded(truth):
    sizes = []
    for frame_count in (500, 5000):
        log = build_log(np.tile(truth, (70, 1, 1))[:frame_count], truth, lost_indices=range(5, frame_count, 7))
        log.notes.append("<img src=x>")
        page = render_report(
            log, compute_metrics(log) | {"input": "<script>", "settings": {"mask": "<b>"}, "backend": ""}
        )
        sizes.append(len(page))
    assert not any(text in page for text in ("<script", "<img src=x", "<td><b>", "http"))
    assert sizes[1] < 1.5 * sizes[0]


def test_frames_dropped_before_the_trackers_first_input_are_not_scored(truth):
    log = RunLog(Trajectory.from_poses(np.arange(len(truth)) * PERIOD_NS, truth), [])
    dropped_count = 20
    points = np.zeros((0, 2))
    track_ids = np.zeros(0, int)
    for index in range(dropped_count):
        log.drop(index * PERIOD_NS)
    for index in range(dropped_count, len(truth)):
        frame = index * PERIOD_NS, State.TRACKING, 0, True, None, 9, (64, 48)
        log.add(
            FrameRecord(*frame, points, points, track_ids >= 0, track_ids, None, truth[index], True, {"total": 1}, None)
        )
    assert log.path.has_truth.sum() == len(truth) - dropped_count
    assert log.path.compute_metrics()["ate_m"] == pytest.approx(0, abs=1e-9)
