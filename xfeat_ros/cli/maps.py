"""The options `--map` and `--save-map` of `eval`."""

import os
from argparse import Namespace

from xfeat_ros.evaluation.log import INTERRUPTED_MESSAGE, RunLog
from xfeat_ros.evaluation.map_run import MapRun
from xfeat_ros.evaluation.results_directory import RESULT_NAMES
from xfeat_ros.global_map.map_file import read_map
from xfeat_ros.outputs.map_session import MapSession
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.utils.errors import USER_FACING_ERRORS, InputError, format_error


def start_map_run(args: Namespace, config: NodeConfig, log: RunLog, has_auxiliary_sensors: bool) -> MapRun | None:
    """Return the sink for the map options, or None without them. Raise `InputError` if the map could not be saved."""
    if args.save_map:
        if config.sensor == "mono" and not has_auxiliary_sensors:
            raise InputError("--save-map needs metres: a stereo or depth camera, or --imu or --wheels")
        _check_save_path(args)
    return (
        MapRun(MapSession(args.map, bool(args.save_map), config), log, config.planar)
        if args.map or args.save_map
        else None
    )


def finish_map_run(args: Namespace, map_run: MapRun, log: RunLog) -> None:
    """Save the map if `args` ask for it, and add the outcome to `log`."""
    if not args.save_map:
        return
    try:
        if INTERRUPTED_MESSAGE in log.problems and args.save_map.exists():
            raise InputError("an interrupted run replaces no map")
        _check_save_path(args)  # The run may take hours.
        log.notes.append(map_run.save_map(args.save_map))
    except USER_FACING_ERRORS as error:
        log.problems.append(f"The map was not saved to {args.save_map}: {format_error(error)}.")


def _check_save_path(args: Namespace) -> None:
    path = args.save_map.resolve()
    if any(path.is_relative_to((args.out / name).resolve()) for name in RESULT_NAMES):
        raise InputError(f"--save-map {args.save_map} is among the results in --out. Choose another name")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"the directory of --save-map {args.save_map} is missing or not writable")
    if path.exists():
        if not args.overwrite:
            raise InputError(f"{args.save_map} exists. Choose another --save-map, or pass --overwrite")
        try:
            read_map(args.save_map)
        except InputError as error:
            raise InputError(f"--save-map replaces only a map, and {error}") from None
