"""The thread on which the node runs its map."""

from threading import Event

from map_clips import CAMERA, track_lap

from xfeat_ros import GlobalMap, TrackerConfig
from xfeat_ros.outputs import map_worker
from xfeat_ros.outputs.map_session import MapSession
from xfeat_ros.outputs.map_worker import MapWorker


def test_frames_do_not_wait_for_a_blocked_worker_and_the_backlog_is_saved_on_close(tmp_path, monkeypatch):
    monkeypatch.setattr(map_worker, "MAX_BACKLOG_IMAGE_COUNT", 10)
    session, is_released, has_images = MapSession(None, True, TrackerConfig()), Event(), []
    add_frame = session.add_frame

    def add_frame_when_released(result, image, *arguments):
        assert is_released.wait(60)
        has_images.append(image is not None)
        return add_frame(result, image, *arguments)

    session.add_frame = add_frame_when_released
    worker = MapWorker(session, tmp_path / "site.map")
    estimates = [worker.submit_frame(result, image, CAMERA, None) for result, image in track_lap()[:15]]
    assert not any(estimate.done() for estimate in estimates)
    is_released.set()
    worker.close()
    worker.close()
    assert has_images == [True] * 10 + [False] * 5
    assert all(estimate.result() for estimate in estimates)
    assert GlobalMap.load(tmp_path / "site.map", CAMERA).keyframe_count == worker.keyframe_count > 1


def test_a_failed_frame_and_a_failed_save_are_reported_and_lose_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(map_worker.log, "propagate", True)  # launch's pytest plugin turns it off in new loggers.
    worker = MapWorker(MapSession(None, True, TrackerConfig()), path := tmp_path / "later/site.map")
    (first, image), (second, _) = track_lap()[:2]
    assert worker.submit_frame(first, image, CAMERA, None).result()
    assert worker.submit_frame(second, image[:100], CAMERA, None).result() is None
    assert "skipped a frame" in caplog.text
    is_saved, message = worker.submit_save().result()
    assert not is_saved and str(path) in message
    path.parent.mkdir()
    worker.close()
    assert GlobalMap.load(path, CAMERA).keyframe_count == 1
