"""The map file: round trips, atomic replacement, and files that must be refused."""

import json
import os
import signal
import zipfile

import numpy as np
import pytest

from xfeat_ros import InputError
from xfeat_ros.global_map import map_file
from xfeat_ros.global_map.map_file import read_map, write_map
from xfeat_ros.global_map.tables import POINT, MapTables, build_edge
from xfeat_ros.global_map.uncertain_pose import UncertainPose
from xfeat_ros.matching.retrieval import GLOBAL_DESCRIPTOR_SIZE


def build_tables(keyframe_count=3):
    rng, tables = np.random.default_rng(0), MapTables()
    for index in range(keyframe_count):
        points = np.ones(50 + index, POINT)
        points["descriptor"] = rng.integers(-127, 128, points["descriptor"].shape)
        tables.add_keyframe(10**18 + index, 0, np.eye(4), points, np.full(GLOBAL_DESCRIPTOR_SIZE, index, "f4"))
    tables.edges = build_edge(0, 1, UncertainPose(np.eye(4), np.eye(6)), is_loop=True)
    tables.remove_points(1)
    return tables


@pytest.fixture
def path(tmp_path):
    write_map(tmp_path / "site.map", build_tables())
    return tmp_path / "site.map"


def test_a_map_is_read_as_it_was_written(path):
    expected, tables = build_tables(), read_map(path)
    assert (tables.keyframes == expected.keyframes).all() and (tables.edges == expected.edges).all()
    assert [points.tobytes() for points in tables.points] == [points.tobytes() for points in expected.points]
    assert (tables.retrieval_index.descriptors == expected.retrieval_index.descriptors).all()
    assert (tables.level_from_map == expected.level_from_map).all()


def test_the_tables_have_the_layout_of_format_version_1():
    assert [dtype.itemsize for dtype in map_file.MEMBERS.values()] == [152, 425, 80, 4160]


def test_a_damaged_file_is_refused_or_unaffected(path):
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for trial in range(200):
        damaged = bytearray(content[: rng.integers(len(content))] if trial % 4 == 0 else content)
        if trial % 4:  # The archive's directory is at its end.
            damaged[-1 - rng.integers(400 if trial % 2 else len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            assert (read_map(path).keyframes == build_tables().keyframes).all()
        except InputError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"descriptor_space": "orb"}, "incompatible network"),
        ({"format": "other"}, "not a map"),
        ({"main_component": 7}, "keyframe that it does not have"),
        ({"level_from_map": [1]}, "level_from_map"),
    ],
)
def test_an_unusable_manifest_is_refused(path, fields, message):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | fields)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(InputError, match=message):
        read_map(path)


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("edges", "target", 3),
        ("edges", "covariance", 0),
        ("keyframes", "pose", np.nan),
        ("keyframes", "point_count", 9),
        ("keyframes", "scene_distance_m", 0),
    ],
)
def test_inconsistent_tables_are_refused(path, table, column, value):
    getattr(tables := build_tables(), table)[column] = value
    write_map(path, tables)
    with pytest.raises(InputError, match="damaged"):
        read_map(path)


def test_a_missing_or_oversized_file_and_a_directory_are_refused(path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_map(path.with_name("other.map"))
    with pytest.raises(InputError, match="not a regular file"):
        read_map(path.parent)
    monkeypatch.setattr(map_file, "MAX_BYTES", 2 << 20)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(3 << 20))
    with pytest.raises(InputError, match="limit for a map is 2 MiB"):
        read_map(path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("owner", "name"), [(zipfile.ZipFile, "open"), (zipfile.ZipFile, "close"), (os, "fsync")])
def test_a_process_that_is_killed_during_a_save_leaves_the_old_map(path, owner, name):
    tables = build_tables(5)
    if (process_id := os.fork()) == 0:
        try:
            setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
            write_map(path, tables)
        finally:
            os._exit(0)
    assert os.waitpid(process_id, 0)[1] == signal.SIGKILL
    assert len(read_map(path).keyframes) == 3
    write_map(path, tables)
    assert len(read_map(path).keyframes) == 5
    assert list(path.parent.iterdir()) == [path]
