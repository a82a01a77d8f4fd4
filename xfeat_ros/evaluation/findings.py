"""Describes a run's outcome in a few sentences, with advice on what to change."""

from dataclasses import dataclass

from xfeat_ros.evaluation.metrics import Metrics
from xfeat_ros.tracking.reasons import Reason

MIN_TRACKED_SHARE = 0.98
# A path has drifted if its error exceeds both MAX_DRIFT_SHARE of its length and the ground truth's uncertainty.
MAX_DRIFT_SHARE = 0.02
TRUTH_SIGMA_M = 0.03
MAX_DRIFT_DEG = 3.0
# The error of a real ground truth puts some poses outside their 95% bound.
MIN_INSIDE_SHARE = 0.8
MAX_FAR_SHARE = 0.01

SCALE_SOURCES = {"stereo": "the baseline", "rgbd": "the unit of the depth", "mono": "the IMU's or the wheels' scale"}
# `_list_remedies` fills the placeholders. A remedy is empty if it does not apply or the run already used it.
ADVICE_TEMPLATES = {
    Reason.BLANK: "Check the exposure and the lens.{sensors}",
    Reason.NOISE: "Check the exposure and the light.{sensors}",
    Reason.FEW_FEATURES: "Too little of the view has texture.{mode}{sensors}",
    Reason.FEW_MATCHES: "The view changed too much between frames.{mode}{recovery}{sensors}",
    Reason.FEW_INLIERS: "See the failed frames in the report, and check the calibration.{mode}",
    Reason.POOR_GEOMETRY: "Too little of the view has texture.{sensors}",
    Reason.MOVING_OBJECT: "See the failed frames in the report.{mask}{sensors}",
    Reason.CONTRADICTS_PREDICTION: "Check the stamps, and look for dropped frames.{sensors}",
    Reason.CONTRADICTS_MAP: "Check the calibration.",
    Reason.SCALE_LOST: "A mono camera must not rotate without translating for long. Use stereo or depth.",
    Reason.NO_CALIBRATION: "Give --calibration.",
    Reason.STAMPS_JUMPED_BACK: "Check the camera's clock.",
}


@dataclass(frozen=True)
class Finding:
    text: str
    is_fault: bool = False


def list_findings(metrics: Metrics) -> list[Finding]:
    """Return the findings for `metrics`. The first one summarises the others."""
    findings = [
        _describe_tracking(metrics),
        *_describe_accuracy(metrics),
        *_describe_references(metrics),
        *_describe_sensor_problems(metrics),
    ]
    if any(finding.is_fault for finding in findings) or not metrics["complete"]:
        return [Finding("This run had trouble." if metrics["complete"] else "This run is incomplete.", True), *findings]
    return [
        Finding("This run went well." if metrics["accuracy"] else "Tracking held, but its accuracy is unknown."),
        *findings,
    ]


def _describe_tracking(metrics: Metrics) -> Finding:
    """Return the finding on the tracked share, with advice for the most frequent failure reason if it is a fault."""
    tracking = metrics["tracking"]
    reasons = metrics["reasons"]
    share = tracking["tracked_share"] or 0
    segments = tracking["segments"]
    states = tracking["states"]
    text = f"{share:.1%} of {tracking['frames']} frames were tracked, in {segments} segment{'s' * (segments != 1)}."
    if share >= MIN_TRACKED_SHARE and segments - reasons.get(Reason.SCALE_FOUND.value, 0) <= 1:
        return Finding(text)
    if states["PREDICTED"]:
        text += f" The IMU or wheel odometry propagated the pose through {states['PREDICTED']} more."
    if states["DROPPED"]:
        text += f" {states['DROPPED']} were dropped."
    if causes := [reason for reason in ADVICE_TEMPLATES if reason.value in reasons]:
        cause = max(causes, key=lambda reason: reasons[reason.value])
        advice = ADVICE_TEMPLATES[cause].format_map(_list_remedies(metrics))
        text += f" Most often, {cause.value} ({reasons[cause.value]} frames). {advice}"
    return Finding(text, True)


def _list_remedies(metrics: Metrics) -> dict[str, str]:
    """Return the sentence for each placeholder in `ADVICE_TEMPLATES`, or "" if it does not apply to this run."""
    settings = metrics.get("settings") or {}  # A run that is scored from recorded Matches has none.
    comparisons = {"--imu": metrics["gyroscope_comparison"], "--wheels": metrics["wheel_comparison"]}
    unused_options = [
        option for option, comparison in comparisons.items() if comparison and not comparison["used_by_tracker"]
    ]
    remedies = dict.fromkeys(("sensors", "mode", "recovery", "mask"), "")
    if unused_options:
        remedies["sensors"] = f" Give {' '.join(unused_options)} to propagate the pose across such gaps."
    elif not _has_used_auxiliary_sensors(metrics):
        remedies["sensors"] = " An IMU or wheel odometry would propagate the pose across such gaps."
    if settings.get("mode") == "sparse":
        remedies["mode"] = " Try --mode auto, which is more robust to low texture, blur and low light."
    if settings and "lighterglue" not in (settings.get("recovery"), settings.get("matcher")):
        remedies["recovery"] = " If the camera moves far between frames, try --recovery lighterglue."
    if settings.get("mask") == "":
        remedies["mask"] = " If the object is the robot's own body, give --mask."
    return remedies


def _has_used_auxiliary_sensors(metrics: Metrics) -> bool:
    comparisons = filter(None, (metrics["gyroscope_comparison"], metrics["wheel_comparison"]))
    has_aiding = metrics["imu"] or metrics["aid_problems"] or metrics["tracking"]["states"]["PREDICTED"]
    return bool(has_aiding) or any(comparison["used_by_tracker"] for comparison in comparisons)


def _describe_references(metrics: Metrics) -> list[Finding]:
    """Return findings on the final difference from the wheel odometry and the gyroscope.

    These sensors drift too, so a difference is not a fault. The list is empty if the run has a ground truth.
    """
    findings: list[Finding] = []
    if metrics["accuracy"]:
        return findings
    if wheels := metrics["wheel_comparison"]:
        distance = "" if wheels["final_difference_m"] is None else f"{wheels['final_difference_m']:.3f} m and "
        text = f"After {wheels['path_length_m']:.2f} m, the path ends {distance}{wheels['final_difference_deg']:.2f}° "
        text += "from the wheel odometry, which drifts too" + (
            ". The tracker used it." if wheels["used_by_tracker"] else "."
        )
        findings.append(Finding(text))
    if gyroscope := metrics["gyroscope_comparison"]:
        text = f"It ends {gyroscope['final_difference_deg']:.2f}° from the gyroscope, after fitting a constant bias"
        findings.append(Finding(text + (". The tracker used it." if gyroscope["used_by_tracker"] else ".")))
    return findings


def _explain_exceeded_bound(metrics: Metrics) -> str:
    """Return a sentence on whether the tracker or the ground truth causes the errors beyond the 95% bound.

    Of the tracker, the ground truth and the gyroscope, the two that agree best are taken as the more accurate.
    """
    gyroscope = metrics["gyroscope_comparison"] or {}
    tracker_to_gyroscope_deg = gyroscope.get("median_difference_deg")
    truth_to_gyroscope_deg = gyroscope.get("truth_median_difference_deg")
    tracker_to_truth_deg = metrics["accuracy"]["rotation_error_deg"]["p50"]
    if tracker_to_gyroscope_deg is not None and truth_to_gyroscope_deg is not None and tracker_to_truth_deg is not None:
        text = (
            f"The gyroscope differs from the tracker's rotations by {tracker_to_gyroscope_deg:.3f}° at the median, "
            f"and from the ground truth's by {truth_to_gyroscope_deg:.3f}°"
        )
        share = gyroscope["inside_95_share"]
        agreement = "" if share is None else f" {share:.0%} of rotations are within their bound of the gyroscope."
        if tracker_to_gyroscope_deg < min(truth_to_gyroscope_deg, tracker_to_truth_deg):
            return f"{text}, so the ground truth is the noisier one.{agreement}"
        if (share or 0) >= MIN_INSIDE_SHARE:
            return f"{agreement.strip()} Nothing here shows whether the tracker or the ground truth causes the rest."
        if share is not None and truth_to_gyroscope_deg < min(tracker_to_gyroscope_deg, tracker_to_truth_deg):
            return f"{text}, so the error is the tracker's. Check the calibration, or inflate the covariance."
    return "The ground truth's own noise and clock offset count too, and nothing here shows which of the two is wrong."


def _describe_accuracy(metrics: Metrics) -> list[Finding]:
    """Return findings on the drift and on the covariance's consistency, or the reason why the run is not scored."""
    if (accuracy := metrics["accuracy"]) is None:
        return [
            Finding(f"{metrics['why_no_accuracy']} So the poses may be wrong in ways that this report cannot show.")
        ]
    length_m = accuracy["path_length_m"]
    final_deg = accuracy["final_error_deg"]
    text = f"After {length_m:.2f} m, the path ends "
    if accuracy["metric"]:
        final_m = accuracy["final_error_m"]
        ate_m = accuracy["ate_m"]
        text += f"{final_m:.3f} m and {final_deg:.2f}° off, and its ATE is {ate_m:.3f} m."
        error_m = max(final_m, ate_m)
    else:
        error_m = accuracy["ate_scaled_m"]
        text += f"{final_deg:.2f}° off. It has no scale; with a fitted scale, its ATE is {error_m:.3f} m."
    has_drifted = error_m > max(TRUTH_SIGMA_M, MAX_DRIFT_SHARE * length_m) or final_deg > MAX_DRIFT_DEG
    has_gap = accuracy["frames_without_pose"] > 0 or (
        metrics["tracking"]["segments"] > 1 and not _has_used_auxiliary_sensors(metrics)
    )
    if (metrics["wheel_comparison"] or {}).get("is_ground_truth"):
        text += " The ground truth is wheel odometry, which drifts too: --ground-truth none leaves it unscored."
    elif has_drifted and has_gap:
        text += " Motion during a loss is missing from it."
    elif has_drifted and accuracy["metric"] and accuracy["ate_scaled_m"] < accuracy["ate_m"] / 2:
        sensor = (metrics.get("settings") or {}).get("sensor", "")
        text += f" Most of that is an error of scale: check {SCALE_SOURCES.get(sensor, 'the source of the scale')}."
    elif has_drifted:
        text += " Check the calibration, and that the ground truth has the camera's clock and extrinsics."
    findings = [Finding(text, has_drifted)]
    if (inside_share := accuracy["covariance"]["inside_95_share"]) is not None:
        pose_share = 1 - accuracy["frames_without_pose"] / max(1, accuracy["frames_with_truth"] - 1)
        far_outside_count = accuracy["covariance"]["far_outside"]
        if (
            inside_share < MIN_INSIDE_SHARE * pose_share
            or far_outside_count > MAX_FAR_SHARE * accuracy["frames_with_truth"]
        ):
            text = f"{inside_share:.0%} of frames have a pose inside its 95% bound, "
            text += f"and {far_outside_count} poses are beyond twice that. "
            findings.append(Finding(text + _explain_exceeded_bound(metrics)))
    return findings


def _describe_sensor_problems(metrics: Metrics) -> list[Finding]:
    """Return a finding per IMU, wheel odometry or depth problem. It is a fault if over 10% of the frames have it."""
    frame_count = metrics["tracking"]["frames"]
    problems = metrics["aid_problems"].copy()
    problems |= {f"No depth: {problem}": count for problem, count in metrics["depth_problems"].items()}
    return [Finding(f"{problem} ({count} frames).", count > frame_count / 10) for problem, count in problems.items()]
