"""A least-squares problem over a body's recent states, with a Gaussian prior from the states that have left it.

`factors` gives the parameters and the residuals. A system (P + 1, P + 1) is the matrix S of the cost [d 1] S [d 1]ᵀ,
for a step d (P,) of the parameters.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from xfeat_ros.geometry.levelling import compute_alignment
from xfeat_ros.geometry.se3 import from_rotation_vector, to_quaternion
from xfeat_ros.inertial.factors import (
    ACCELEROMETER,
    BIASES,
    GRAVITY,
    IMU_CLOCK,
    IMU_ROTATION,
    KERNEL_STATE,
    LOG_SCALE,
    MEASURED_GROUP_COUNT,
    ROW_COUNT,
    ROW_GROUPS,
    SHARED_COUNT,
    STATE,
    STATE_SIZE,
    VELOCITY_DAMPING,
    WHEEL_CLOCK,
    WHEEL_FACTORS,
    WHEEL_LEVER,
    WHEEL_ROTATION,
    compute_state_pose,
    linearise_factors,
)
from xfeat_ros.utils.arrays import Array, Bool2D, Double1D, Double2D, Int1D
from xfeat_ros.utils.jit import kernel

FIXED_SIGMA = 1e-4  # of a value that is held constant
MAX_STEP_COUNT = 6
CONVERGED_STEP = 0.01  # in radians, metres and so on. The error that the next step would remove is about its square.

# The shared values before any measurement
INITIAL_VALUES = np.zeros(SHARED_COUNT)
INITIAL_VALUES[WHEEL_FACTORS:WHEEL_ROTATION] = 1
INITIAL_SIGMAS = np.empty(SHARED_COUNT)
INITIAL_SIGMAS[GRAVITY:BIASES] = 0.3, 0.3, 3.0  # The first estimate takes the acceleration for zero.
INITIAL_SIGMAS[BIASES:IMU_CLOCK] = 0.1  # rad/s and m/s²
INITIAL_SIGMAS[[IMU_CLOCK, WHEEL_CLOCK]] = 0.03
INITIAL_SIGMAS[IMU_ROTATION:WHEEL_CLOCK] = math.radians(4)
INITIAL_SIGMAS[WHEEL_FACTORS:WHEEL_ROTATION] = 0.25
INITIAL_SIGMAS[WHEEL_ROTATION:WHEEL_LEVER] = math.radians(2)
INITIAL_SIGMAS[WHEEL_LEVER:LOG_SCALE] = 0.05
INITIAL_SIGMAS[LOG_SCALE] = FIXED_SIGMA


class Optimum(NamedTuple):
    """The minimum of a system."""

    system: Array
    step: Array  # (P,)
    cost: float
    covariance: Array  # (P, P)


@dataclass(frozen=True)
class StateWindow:
    """K states, oldest first, and the P parameters of the problem. Each method returns a new window."""

    states: Array  # (K,) of `STATE`
    values: Array  # (P,)
    prior: Array  # a system about `prior_values`. It holds no information on the absolute position.
    prior_values: Array
    world_from_gravity: Array  # a quaternion
    first_index: int = 0  # The factors of earlier states are all in the prior.

    @classmethod
    def create_initial(cls, stamp_ns: int, keyframe_id: int) -> "StateWindow":
        """Return the window of one keyframe, whose body frame is the world frame."""
        states = np.zeros(1, STATE)
        states["stamp_ns"] = stamp_ns
        states["keyframe_id"] = keyframe_id
        states["orientation"] = 0, 0, 0, 1
        states["previous"] = states["reference"] = -1
        information = np.r_[INITIAL_SIGMAS**-2, np.repeat([0, FIXED_SIGMA**-2, 0], 3), 0]
        values = np.r_[INITIAL_VALUES, np.zeros(STATE_SIZE)]
        return cls(states, values, np.diag(information), values, states["orientation"][0].copy())

    @property
    def keyframe_index(self) -> int:
        """The index of the newest keyframe's state."""
        return int(self.states["keyframe_id"].argmax())

    def get_columns(self, index: int, start: int = 0, size: int = STATE_SIZE) -> slice:
        """Return the parameters of the state at `index`, from `POSITION`, `ROTATION` or `VELOCITY` as `start`."""
        first = SHARED_COUNT + STATE_SIZE * (index % len(self.states)) + start
        return slice(first, first + size)

    def compute_pose(self, index: int, reference: int = -1) -> Array:
        """Return the pose (4, 4) of the state at `index` in the world, or in the state at `reference`."""
        return compute_state_pose(self.states.view(KERNEL_STATE), self.values, index % len(self.states), reference)

    def append_state(self, state: Array, state_values: Array) -> "StateWindow":
        """Return the window with `state` (1,), whose parameters start at `state_values` (STATE_SIZE,)."""
        size = len(self.values)
        prior = np.zeros((size + STATE_SIZE + 1,) * 2)
        prior[:size, :size] = self.prior[:-1, :-1]
        prior[-1, :size] = prior[:size, -1] = self.prior[-1, :-1]
        states = np.frombuffer(bytearray(self.states.tobytes() + state.tobytes()), STATE)
        values, prior_values = (np.concatenate([old, state_values]) for old in (self.values, self.prior_values))
        return StateWindow(states, values, prior, prior_values, self.world_from_gravity, self.first_index)

    def replace_column(self, name: str, column: Array) -> "StateWindow":
        states = self.states.copy()
        states[name] = column
        return replace(self, states=states)

    def linearise(self) -> Array:
        """Return the rows of all factors, used or not, as `linearise_factors` does."""
        return linearise_factors(self.states.view(KERNEL_STATE), self.values, self.world_from_gravity, self.first_index)

    def build_system(self, rows: Array, is_used: Array | None = None) -> Array:
        """Return the system of the prior and of `rows`. `is_used` replaces that column of the states that have rows."""
        is_used = self.states["is_used"][self.first_index :].copy() if is_used is None else is_used
        return _accumulate_system(self.prior, self.values - self.prior_values, rows, is_used)

    def solve_system(self, system: Array) -> Optimum:
        """Return the optimum of `system`, with the position of the newest origin, or of the oldest state, constant."""
        origin_index = max(
            [0, *(index for index, is_origin in enumerate(self.states["is_origin"].tolist()) if is_origin)]
        )
        first = self.get_columns(origin_index).start
        swept = system.copy()
        for column in range(first, first + 3):
            swept[column, column] += FIXED_SIGMA**-2
        _sweep_system(swept, np.arange(len(self.values)))
        return Optimum(system, swept[-1, :-1], float(swept[-1, -1]), swept[:-1, :-1])

    def optimise(self) -> tuple["StateWindow", Optimum]:
        """Return the window after Gauss-Newton, and its last step."""
        window = self
        for _ in range(MAX_STEP_COUNT):
            optimum = window.solve_system(window.build_system(window.linearise()))
            window = window.apply_step(optimum.step)
            if abs(optimum.step).max() < CONVERGED_STEP:
                break
        return window, optimum

    def apply_step(self, step: Array) -> "StateWindow":
        return StateWindow(
            self.states, self.values + step, self.prior, self.prior_values, self.world_from_gravity, self.first_index
        )

    def remove_state(self, index: int) -> "StateWindow":
        """Return the window without the state at `index`, whose factors move into the prior."""
        columns = self.get_columns(index)
        rows = self.linearise()
        rows[~rows[:, columns].any(axis=1)] = 0
        is_kept = np.ones(len(self.values) + 1, bool)
        is_kept[columns] = False
        states = np.delete(self.states, index)
        for name in ("previous", "reference"):
            states[name] = np.where(states[name] == index, -1, states[name] - (states[name] > index))
        values = self.values[is_kept[:-1]]
        return StateWindow(
            states, values, _eliminate_parameters(self.build_system(rows), is_kept), values, self.world_from_gravity
        )

    def summarise(self, system: Array) -> "StateWindow":
        """Return the window of the newest keyframe and the newest state alone, from the `system` at the optimum."""
        indices = sorted({self.keyframe_index, len(self.states) - 1})
        is_kept = np.arange(len(system)) < SHARED_COUNT
        for index in indices:
            is_kept[self.get_columns(index)] = True
        values = self.values[is_kept[:-1]]
        is_kept[-1] = True
        prior = _eliminate_parameters(system, is_kept)
        prior[-1] = prior[:, -1] = 0
        states = self.states.take(indices)
        states["is_origin"] = False
        return StateWindow(states, values, prior, values, self.world_from_gravity, len(indices))

    def add_process_noise(self, variances: Array) -> "StateWindow":
        """Return the window whose prior lets the shared values drift by `variances` (SHARED_COUNT,), or by infinity."""
        indices = np.flatnonzero(variances)
        coupling = self.prior[indices]
        change = coupling.T @ np.linalg.solve(coupling[:, indices] + np.diag(1 / variances[indices]), coupling)
        return replace(self, prior=self.prior - change)

    def reset_gravity(self, gravity: Array) -> "StateWindow":
        """Return the window with the first estimate of `gravity` (3,) along the world's axes."""
        magnitude = math.hypot(*gravity)
        rotation = from_rotation_vector(compute_alignment(np.array([0.0, 0.0, 1.0]), gravity / magnitude))
        window = replace(self, world_from_gravity=np.array(to_quaternion(rotation)))
        return window.reset_values(np.arange(GRAVITY, BIASES), np.array([0, 0, magnitude]))

    def reset_values(
        self, indices: Array, values: Array | float | None = None, sigmas: Array | float | None = None
    ) -> "StateWindow":
        """Return the window with a new, independent prior on the shared values at `indices`: by default, the first."""
        variances = np.zeros(SHARED_COUNT)
        variances[indices] = np.inf
        prior = self.add_process_noise(variances).prior
        prior[indices] = prior[:, indices] = 0
        prior[indices, indices] = (INITIAL_SIGMAS[indices] if sigmas is None else sigmas) ** -2.0
        new_values, prior_values = self.values.copy(), self.prior_values.copy()
        new_values[indices] = prior_values[indices] = INITIAL_VALUES[indices] if values is None else values
        return StateWindow(self.states, new_values, prior, prior_values, self.world_from_gravity, self.first_index)


def _eliminate_parameters(system: Array, is_kept: Array) -> Array:
    """Return the Schur complement of `system` on the rows `is_kept` (P + 1,), which include the last."""
    swept = system.copy()
    _sweep_system(swept, np.flatnonzero(~is_kept))
    indices = np.flatnonzero(is_kept)
    reduced = swept.take(indices, 0).take(indices, 1)
    symmetric: Array = (reduced + reduced.T) / 2
    return symmetric


@kernel
def _accumulate_system(prior: Double2D, shift: Double1D, rows: Double2D, is_used: Bool2D) -> Array:
    """Return `prior` about a point that is moved by `shift` (P,), plus the squares of the `rows` that are used."""
    system = prior.copy()
    size = len(shift)
    for a in range(size):
        for b in range(size):
            system[a, size] += prior[a, b] * shift[b]
        system[size, size] += shift[a] * (system[a, size] + prior[a, size])
        system[size, a] = system[a, size]
    for i in range(len(rows)):
        index, group = i // ROW_COUNT, ROW_GROUPS[i % ROW_COUNT]
        if group < MEASURED_GROUP_COUNT and not is_used[index, group]:
            continue
        if group == VELOCITY_DAMPING and is_used[index, ACCELEROMETER]:
            continue
        for a in range(size + 1):
            factor = rows[i, a]
            if factor != 0:
                for b in range(size + 1):
                    system[a, b] += factor * rows[i, b]
    return system


@kernel
def _sweep_system(system: Double2D, pivots: Int1D) -> None:
    """Apply Gauss-Jordan elimination to `system` in place, on the indices `pivots`.

    Their block becomes its inverse, and the remaining block its Schur complement. A remaining row holds, in their
    columns, the step that they take for a unit step of its own parameter.
    """
    pivot_row = np.empty(len(system))
    for k in pivots:
        inverse = 1 / system[k, k]
        system[k, k] = 1.0
        for b in range(len(system)):
            pivot_row[b] = system[k, b] = inverse * system[k, b]
        for a in range(len(system)):
            factor = system[a, k]
            if a != k and factor != 0:
                system[a, k] = 0.0
                for b in range(len(system)):
                    system[a, b] -= factor * pivot_row[b]
