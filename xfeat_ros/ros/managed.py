"""A lifecycle node that a lifecycle manager, such as Nav2's, can control."""

import uuid
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lifecycle_msgs.srv import ChangeState
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn

HEARTBEAT_PERIOD_S = 0.25
BOND_TIMEOUT_S = 4.0  # Nav2's default. The value in the message is only informative.


class ManagedNode(LifecycleNode):
    """A subclass applies `is_active` in `update_activation`, and clears its state in `reset_state` on cleanup."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.is_active = False
        self._bond: _Bond | None = None
        change_state_service = next(service for service in self.services if service.srv_type is ChangeState)
        change_state = change_state_service.callback

        def try_change_state(request: ChangeState.Request, response: ChangeState.Response) -> ChangeState.Response:
            # rclpy raises RCLError, a RuntimeError, for a transition that is invalid in the current state.
            with suppress(RuntimeError):
                change_state(request, response)
            return response

        change_state_service.callback = try_change_state

    def start_lifecycle(self, autostart: bool) -> None:
        """Configure and activate the node if `autostart`. Otherwise create the bond for a lifecycle manager."""
        if autostart:
            self.trigger_configure()
            self.trigger_activate()
        elif find_spec("bond"):
            self._bond = _Bond(self)

    def update_activation(self) -> None:
        raise NotImplementedError

    def reset_state(self) -> None:
        raise NotImplementedError

    def on_activate(self, _: Any) -> TransitionCallbackReturn:
        return self._set_active(True)

    def on_deactivate(self, _: Any) -> TransitionCallbackReturn:
        return self._set_active(False)

    def on_shutdown(self, _: Any) -> TransitionCallbackReturn:
        return self._set_active(False)

    def on_cleanup(self, _: Any) -> TransitionCallbackReturn:
        self.reset_state()
        return TransitionCallbackReturn.SUCCESS

    def _set_active(self, is_active: bool) -> TransitionCallbackReturn:
        if self._bond and is_active != self.is_active:
            self._bond.set_active(is_active)
        self.is_active = is_active
        self.update_activation()
        return TransitionCallbackReturn.SUCCESS


class _Bond:
    """Publishes the heartbeat of an active node. Nav2's lifecycle manager treats a node without one as failed."""

    def __init__(self, node: LifecycleNode) -> None:
        status_type = import_module("bond.msg").Status
        self._status = status_type(
            id=node.get_name(), heartbeat_timeout=BOND_TIMEOUT_S, heartbeat_period=HEARTBEAT_PERIOD_S
        )
        self._publisher = node.create_publisher(status_type, "bond", 10)
        self._clock = Clock(clock_type=ClockType.STEADY_TIME)
        self._timer = node.create_timer(HEARTBEAT_PERIOD_S, self._publish_heartbeat, clock=self._clock)
        self._timer.cancel()

    def set_active(self, is_active: bool) -> None:
        """Start the heartbeat with a new instance ID, or stop it. Publish the new status at once."""
        self._status.active = is_active
        if is_active:
            self._status.instance_id = str(uuid.uuid4())
            self._timer.reset()
        else:
            self._timer.cancel()
        self._publish_heartbeat()

    def _publish_heartbeat(self) -> None:
        self._status.header.stamp = self._clock.now().to_msg()
        self._publisher.publish(self._status)
