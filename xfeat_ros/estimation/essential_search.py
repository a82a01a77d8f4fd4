"""Finds every essential-matrix model that fits the static scene."""

import math
from dataclasses import replace
from itertools import product

import numpy as np

from xfeat_ros.estimation.correspondences import (
    MIN_TRUSTED_COUNT,
    SAMPLE_SIZE,
    Correspondences,
    compensate_rows,
    get_trusted_sample,
    get_uniform_subset,
    index_correspondences,
)
from xfeat_ros.estimation.essential import EssentialModel, evaluate_essential, refine_essential, run_essential_ransac
from xfeat_ros.estimation.planar_ambiguity import find_other_planar_solution
from xfeat_ros.estimation.rotation_only import RotationModel, fit_rotation
from xfeat_ros.utils.arrays import Array

# Matches with several times the median parallax are near, or on something that moves. Hypotheses come from the others,
# which are taken for the background.
BACKGROUND_PARALLAX_RATIO = 3.0
BACKGROUND_TOLERANCE_PX = 1.0
# Short baselines have false optima, so Gauss-Newton also starts along these lines. Few corners add the diagonals.
AXES = np.eye(3)
DIAGONALS = np.array([axis for axis in product((1.0, 0.0, -1.0), repeat=3) if axis > (0, 0, 0) and axis.count(0) < 2])
# Two hypotheses whose costs differ by less than this times the root of the number of matches fit equally well.
TIE_MARGIN = 0.7
MAX_BACKGROUND_COST_RISE = 1 / 3  # of that margin
DISTINCT_SIGMAS = 3.0
DISTINCT_RAD = 0.3
MAX_HYPOTHESES = 3
RANSAC_RESIDUAL_SCALE = 1.2
RANSAC_ITERATIONS = 50


def find_essential_models(correspondences: Correspondences, rotation: RotationModel) -> list[EssentialModel]:
    """Return the best model, followed by a second if one fits equally well."""
    rows, subset = correspondences.rows, get_uniform_subset(correspondences)
    max_parallax_px = BACKGROUND_PARALLAX_RATIO * rotation.parallax_px + BACKGROUND_TOLERANCE_PX
    background_indices = subset[rotation.parallaxes_px[subset] < max_parallax_px]
    background = rows.take(background_indices)
    has_corners = correspondences.covariance_inflation == 1
    sample, directions = (background[:SAMPLE_SIZE], [*AXES]) if has_corners else (background, [*AXES, *DIAGONALS])
    models = [refine_essential(sample, rotation.rotation, direction) for direction in directions]
    ransac_rows = rows.take(get_trusted_sample(correspondences, SAMPLE_SIZE))
    if motion := run_essential_ransac(ransac_rows, correspondences.pixel_rad, RANSAC_RESIDUAL_SCALE, RANSAC_ITERATIONS):
        models.append(refine_essential(sample, *motion, max_scale=RANSAC_RESIDUAL_SCALE))
    if other := find_other_planar_solution(sample, _select_best_models(models)[0]):
        models.append(other)
    models = [
        refine_essential(background, model.rotation, model.direction, model.residual_scale)
        for model in _select_best_models(models)
    ]
    models = [_refine_on_all_rows(rows, background_indices, model) for model in _select_best_models(models)]
    return _select_best_models(models)[:2]


def may_be_reversed(correspondences: Correspondences, readout_rotation: Array, keyframe_from_camera: Array) -> bool:
    """Return False if no motion with a translation opposite to that of the pose (4, 4) fits the two views as well.

    It fits a sample, without RANSAC, in a fraction of the time of `find_essential_models`.
    """
    rows = correspondences.rows.take(get_trusted_sample(correspondences, SAMPLE_SIZE))
    rows = compensate_rows(rows[rows["sigma_px"] < math.inf], readout_rotation)
    if len(rows) < MIN_TRUSTED_COUNT:
        return True
    translation = keyframe_from_camera[:3, 3]
    rotation = fit_rotation(index_correspondences(rows, correspondences.pixel_rad)).rotation
    models = [refine_essential(rows, rotation, direction) for direction in AXES]
    models.append(refine_essential(rows, keyframe_from_camera[:3, :3], translation))
    return any(model.direction @ translation < 0 for model in _select_best_models(models))


def _refine_on_all_rows(rows: Array, background_indices: Array, model: EssentialModel) -> EssentialModel:
    """Return `model` refined on `rows`, or only evaluated on them if that would worsen its fit to the background."""
    scale = model.residual_scale
    refined = refine_essential(rows, model.rotation, model.direction, scale, selects_sign=False)
    cost_rise = refined.compute_cost(scale, background_indices) - model.compute_cost(scale)
    if cost_rise < MAX_BACKGROUND_COST_RISE * _compute_tie_margin(scale, len(background_indices)):
        return replace(refined, residual_scale=min(refined.residual_scale, scale))
    return evaluate_essential(rows, model)


def _select_best_models(models: list[EssentialModel]) -> list[EssentialModel]:
    """Return the distinct `models` whose costs tie with the least, in ascending order of cost."""
    scale = min(model.residual_scale for model in models)
    costs = [model.compute_cost(scale) for model in models]
    limit = min(costs) + _compute_tie_margin(scale, len(models[0].chi2))
    selected: list[EssentialModel] = []
    for cost, model in sorted(zip(costs, models, strict=True), key=lambda pair: pair[0]):
        if cost < limit and all(_are_distinct(better, model) for better in selected):
            selected.append(model)
    return selected[:MAX_HYPOTHESES]


def _compute_tie_margin(residual_scale: float, count: int) -> float:
    return TIE_MARGIN * math.sqrt(count) * max(1.0, residual_scale)


def _are_distinct(model: EssentialModel, other: EssentialModel) -> bool:
    limit_rad = min(DISTINCT_RAD, DISTINCT_SIGMAS * model.direction_sigma_rad)
    return math.dist(model.direction, other.direction) > limit_rad
