"""Selects a camera of a multi-camera file by the image topic that the file states for it."""

import re
from collections.abc import Mapping

# Raw, rectified and compressed topics of one camera differ only in this suffix.
IMAGE_SUFFIX = re.compile(r"(/image(_(raw|rect|mono|color))*)?(/compressed)?/*$")


def find_camera_by_topic(camera_topics: Mapping[str, object], image_topic: str) -> str | None:
    """Return the key of the only camera on `image_topic`, or None. Either topic may have an additional namespace."""
    if not image_topic:
        return None
    requested_topic = "/" + image_topic.strip("/")
    topics = {name: "/" + str(topic).strip("/") for name, topic in camera_topics.items() if topic}
    camera_namespace = _remove_image_suffix(requested_topic)
    for names in (
        [name for name, topic in topics.items() if topic == requested_topic],
        [name for name, topic in topics.items() if _remove_image_suffix(topic) == camera_namespace],
        [
            name
            for name, topic in topics.items()
            if _matches_up_to_namespace(_remove_image_suffix(topic), camera_namespace)
        ],
    ):
        if names:
            return names[0] if len(names) == 1 else None
    return None


def _remove_image_suffix(topic: str) -> str:
    return IMAGE_SUFFIX.sub("", topic)


def _matches_up_to_namespace(first: str, second: str) -> bool:
    """Return True if both topics are non-empty, and one equals the other with a namespace prepended."""
    return bool(first and second) and (first.endswith(second) or second.endswith(first))
