"""`python -m xfeat_ros.ros [--ros-args ...]` runs the node."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from xfeat_ros.utils.errors import USER_FACING_ERRORS, format_error

# Numba and the messages' type support import these if they can, which costs time and memory.
UNUSED_PACKAGES = ("scipy", "coverage", "colorama", "rosidl_generator_py.generate_py_impl")
M_ARENA_MAX = -8  # from glibc's malloc.h
SPIN_TIMEOUT_S = 0.2
SHUTDOWN_TIMEOUT_S = 1.5  # after a signal, to finish the current frame and shut down cleanly


def main() -> int:
    # Start-up takes seconds and needs no cleanup, so a signal exits at once. The slow imports follow this handler.
    _set_signal_handler(lambda: os._exit(0))
    gc.disable()  # Scanning the libraries' objects would slow the start-up, and occasionally stall a frame.
    _reduce_memory_use()
    exit_tasks = _start_shutdown_watchdog()
    import rclpy
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.signals import SignalHandlerOptions

    from xfeat_ros.ros.node_transport import select_transport

    transport = select_transport()
    os.environ.update(transport.get_environment_overrides())
    try:
        # rclpy's own handlers would shut the context down while a frame is being published.
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:  # such as an unreadable parameter file
        hint = " Set ROS_LOG_DIR to a writable directory." if "logging" in str(error) else ""
        print(f"xfeat: {error}{hint}", file=sys.stderr)
        return 1
    try:
        from xfeat_ros.ros.node import TrackerNode

        node = TrackerNode(transport)
    except USER_FACING_ERRORS as error:
        print(f"xfeat: {format_error(error)}", file=sys.stderr)
        return 1
    exit_tasks.append(node.close_map)
    gc.freeze()
    gc.enable()
    stop_requests: list[bool] = []
    _set_signal_handler(lambda: stop_requests.append(True))
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    executor.add_node(node.image_node)
    while not stop_requests:
        executor.spin_once(SPIN_TIMEOUT_S)
    _set_signal_handler(None)
    node.destroy_node()
    rclpy.shutdown()
    return 0


def _reduce_memory_use() -> None:
    """Block the import of `UNUSED_PACKAGES`, and limit glibc to one malloc arena. Call it before any thread starts."""
    for name in UNUSED_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 1)  # A per-thread arena would retain that thread's peak allocation.


def _set_signal_handler(handler: Callable[[], None] | None) -> None:
    """Call `handler` on SIGINT and SIGTERM, or ignore both signals if it is None."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN if handler is None else lambda *_: handler())


def _start_shutdown_watchdog() -> list[Callable[[], None]]:
    """Start a thread that exits the process `SHUTDOWN_TIMEOUT_S` after a signal, and return a list of tasks.

    The thread finishes those tasks first, however long they take. It also works while the main thread is blocked,
    as when a parameter change makes it convert a network.
    """
    exit_tasks: list[Callable[[], None]] = []
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd)

    def terminate_after_signal() -> None:
        os.read(read_fd, 1)
        time.sleep(SHUTDOWN_TIMEOUT_S)
        for task in exit_tasks:
            task()
        os._exit(0)

    threading.Thread(target=terminate_after_signal, daemon=True).start()
    return exit_tasks


if __name__ == "__main__":
    sys.exit(main())
