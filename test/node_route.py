"""Run field cases through the node. One node process handles all cases in sequence, as it would on a robot."""

from field_routes import format_states
from rig import get_node_statuses
from sensor_msgs import msg
from std_srvs.srv import Trigger

from xfeat_ros.io.bags import types
from xfeat_ros.ros.config import NodeConfig
from xfeat_ros.ros.messages import build_camera_message


class NodeRoute:
    def __init__(self, rig):
        self._rig = rig
        self._publishers = {}
        self._settings = {}
        self._rejected_count = 0

    def __call__(self, case):
        """Reset the node, send it `case`, and return (outputs, error_output) like `field_routes.run_library`."""
        rig = self._rig
        settings = case.settings | {"sensor": case.sensor}
        for name, value in ({name: getattr(NodeConfig(), name) for name in self._settings} | settings).items():
            assert rig.set_parameter(name, value).successful
        if case.sensor != self._settings.get("sensor"):  # The node recreates its subscriptions.
            while self._publishers:
                rig.destroy_publisher(self._publishers.popitem()[1])
        self._settings = settings
        rig.call_service(Trigger, "reset")
        self._connect_publishers(
            {topic: type_name for frame in case.frames for topic, type_name, _ in case.build_messages(frame)}
        )
        outputs = []
        errors = []
        for frame in case.frames:
            rig.matches.clear()
            self._publish_messages(case.build_messages(frame))
            rig.wait_until(lambda: rig.matches or self._get_rejection_messages())
            outputs.append(rig.matches[0] if rig.matches else None)
            errors += self._get_rejection_messages()[:1]
            self._rejected_count += not rig.matches
        if "U" in format_states(outputs):
            errors.append(rig.wait_for_status()["message"])
        return outputs, " ".join(errors)

    def _get_rejection_messages(self):
        """Return the messages of the diagnostic statuses that report a newly rejected frame."""
        return [
            status["message"]
            for status in get_node_statuses(self._rig)
            if int(status["frames_rejected"]) > self._rejected_count
        ]

    def _connect_publishers(self, type_names):
        for topic, type_name in type_names.items():
            message_type = getattr(msg, type_name.rpartition("/")[2])
            if topic in self._publishers and self._publishers[topic].msg_type is not message_type:
                self._rig.destroy_publisher(self._publishers.pop(topic))
            if topic not in self._publishers:
                self._publishers[topic] = self._rig.connect_publisher(message_type, topic)

    def _publish_messages(self, messages):
        for topic, type_name, fields in messages:
            self._publishers[topic].publish(build_camera_message(fields))
            if type_name == types.CAMERA_INFO:  # DDS does not order messages across topics.
                self._rig.synchronise_with_node()
