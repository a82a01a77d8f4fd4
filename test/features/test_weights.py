import functools
import http.server
import threading

import pytest

from xfeat_ros import Tracker, TrackerConfig, XFeatError
from xfeat_ros.features import weights


def read_xfeat_weights():
    return weights.load_weights("xfeat").content


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local HTTP server that replaces `BASE_URL`. Yields (served path, cache directory, expected content)."""
    content = read_xfeat_weights()
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(weights, "BASE_URL", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XFEAT_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("XFEAT_WEIGHTS_DIR", raising=False)
        yield tmp_path / "served/xfeat.pt", tmp_path / "cache", content
        http_server.shutdown()


def test_weights_are_downloaded_once(server):
    served_path, cache_directory, content = server
    served_path.write_bytes(content)
    assert read_xfeat_weights() == content
    served_path.unlink()
    assert read_xfeat_weights() == content
    assert [path.name for path in cache_directory.iterdir()] == ["xfeat.pt"]


def test_a_corrupt_cache_file_is_replaced(server):
    served_path, cache_directory, content = server
    served_path.write_bytes(content)
    cache_directory.mkdir()
    (cache_directory / "xfeat.pt").write_bytes(content[:1000])
    assert read_xfeat_weights() == (cache_directory / "xfeat.pt").read_bytes() == content


def test_a_download_with_a_wrong_checksum_is_rejected_and_not_cached(server):
    served_path, cache_directory, content = server
    served_path.write_bytes(content[:-1])
    with pytest.raises(XFeatError, match="is not the XFeat weights"):
        read_xfeat_weights()
    assert not cache_directory.exists()


def test_a_failed_download_names_the_url_the_checksum_and_the_environment_variable(server):
    with pytest.raises(XFeatError) as caught:
        Tracker(None, TrackerConfig(network="xfeat"))
    assert all(part in str(caught.value) for part in (weights.XFEAT.url, weights.XFEAT.sha256, "XFEAT_WEIGHTS_DIR"))


def test_an_invalid_weights_dir_raises_without_falling_back(tmp_path):
    with pytest.raises(XFeatError, match="Cannot read"):
        Tracker(None, TrackerConfig(network="xfeat", weights_dir=str(tmp_path)))
    (tmp_path / "xfeat.pt").write_bytes(b"other")
    with pytest.raises(XFeatError, match="is not the XFeat weights"):
        Tracker(None, TrackerConfig(network="xfeat", weights_dir=str(tmp_path)))
