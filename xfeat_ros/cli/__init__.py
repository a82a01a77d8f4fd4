"""The `xfeat-ros` command."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from xfeat_ros.utils.errors import USER_FACING_ERRORS, format_error

INTERRUPTED_EXIT_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    def run_command() -> int:
        # `doctor` must run even if the other commands' modules cannot be imported.
        if list(sys.argv[1:] if argv is None else argv) == ["doctor"]:
            from xfeat_ros.cli.doctor import check_installation

            return check_installation()
        args = import_command_module("xfeat_ros.cli.arguments").build_parser().parse_args(argv)
        return int(args.command(args))

    return run_with_error_handling(run_command)


def import_command_module(module_name: str) -> ModuleType:
    """Import a command's module, and exit if a signal interrupts that."""
    if module_name in sys.modules:
        return import_module(module_name)
    gc.disable()  # Scanning the libraries' objects, now and again at exit, would take a seventh of a short command.
    try:
        # The handler exits directly, because extension modules swallow exceptions while they initialize.
        with handle_signals(lambda _: os._exit(INTERRUPTED_EXIT_STATUS)):
            return import_module(module_name)
    finally:
        gc.freeze()
        gc.enable()


def run_with_error_handling(command: Callable[[], int]) -> int:
    """Call `command` and return its exit status. Print a user-facing error as one line, without a traceback."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("xfeat_ros").setLevel(logging.INFO)
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    try:
        with handle_signals(raise_interrupt):
            return command()
    except (KeyboardInterrupt, Exception) as error:
        # Some libraries convert a KeyboardInterrupt into another exception type.
        if received_signals or isinstance(error, KeyboardInterrupt):
            return INTERRUPTED_EXIT_STATUS
        if not isinstance(error, USER_FACING_ERRORS):
            raise
        print(f"xfeat-ros: {format_error(error)}", file=sys.stderr)
        return 1


@contextmanager
def handle_signals(callback: Callable[[int], None]) -> Iterator[None]:
    """Call `callback` with the signal number on SIGINT and SIGTERM, and restore the previous handlers on exit."""
    signal_numbers = signal.SIGINT, signal.SIGTERM
    previous_handlers = [signal.signal(number, lambda received, _: callback(received)) for number in signal_numbers]
    try:
        yield
    finally:
        for number, handler in zip(signal_numbers, previous_handlers, strict=True):
            signal.signal(number, handler)
