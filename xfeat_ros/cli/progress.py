"""Progress display, signal handling and final output for long-running commands."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import GeneratorType

from tqdm import tqdm

from xfeat_ros.cli import INTERRUPTED_EXIT_STATUS, handle_signals
from xfeat_ros.evaluation.findings import list_findings
from xfeat_ros.evaluation.log import INTERRUPTED_MESSAGE
from xfeat_ros.evaluation.metrics import Metrics
from xfeat_ros.evaluation.summary import format_table, list_remarks, summarize_metrics
from xfeat_ros.utils.errors import InputError, escape_unprintable
from xfeat_ros.utils.jit import load_kernels

LOG_PERIOD_S = 5  # the progress bar's update period when stderr is not a terminal


@contextmanager
def collect_stop_signals() -> Iterator[list[int]]:
    """Yield a list to which SIGINT and SIGTERM append their number, so the caller can write results before exiting."""
    stop_signals: list[int] = []
    with handle_signals(stop_signals.append):
        yield stop_signals


def compile_kernels(stack: ExitStack) -> None:
    """Compile once the arguments are known to be valid. A signal unwinds `stack` with `KeyboardInterrupt` and exits.

    The handler cannot simply raise, because the compiler swallows exceptions.
    """

    def terminate_process(_: int) -> None:
        try:
            stack.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        finally:
            os._exit(INTERRUPTED_EXIT_STATUS)

    with handle_signals(terminate_process):
        load_kernels()


def run_with_progress(steps: Iterator[object], total: int | None, stop_signals: list[int], problems: list[str]) -> int:
    """Iterate over `steps` with a progress bar, and return the number of completed steps.

    Iteration ends early if a step raises `InputError` or `stop_signals` is not empty. The cause is appended to
    `problems`.
    """
    step_count = 0
    try:
        with tqdm(total=total, unit="frame", mininterval=0.2 if sys.stderr.isatty() else LOG_PERIOD_S) as bar:
            for _ in steps:
                bar.update()
                step_count += 1
                if stop_signals:
                    problems.append(INTERRUPTED_MESSAGE)
                    break
    except InputError as error:
        problems.append(INTERRUPTED_MESSAGE if stop_signals else f"{error}. Only the data before that point is used.")
    finally:
        if isinstance(steps, GeneratorType):
            steps.close()
    return step_count


def report_results(metrics: Metrics, output_directory: Path) -> int:
    """Print a run's findings, summary table and problems, and return the exit status."""
    print(*(escape_unprintable(finding.text) for finding in list_findings(metrics)), "", sep="\n")
    print(
        format_table(list(summarize_metrics(metrics).items())),
        *map(escape_unprintable, list_remarks(metrics)),
        sep="\n",
    )
    print(f"Report: {output_directory / 'report.html'}")
    return report_problems(metrics["problems"])


def report_problems(problems: list[str]) -> int:
    """Print `problems` to stderr, and return the exit status: 130 if interrupted, 1 for other problems, else 0."""
    for problem in problems:
        print(f"xfeat-ros: {escape_unprintable(problem)}", file=sys.stderr)
    return INTERRUPTED_EXIT_STATUS if INTERRUPTED_MESSAGE in problems else int(bool(problems))
