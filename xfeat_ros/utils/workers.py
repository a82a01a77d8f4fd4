"""A thread pool for a frame's array operations. Its idle threads sleep instead of spinning."""

import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Result = TypeVar("Result")
SecondResult = TypeVar("SecondResult")
Outcome = tuple[Any, BaseException | None]  # a function's result, and the exception that it raised
# Each task has its own queue for the outcome, so an interrupted call cannot leave one for a later call.
Task = tuple[Callable[[], Any], SimpleQueue[Outcome]]


class Workers:
    """A pool of the calling thread and `thread_count - 1` others. Only functions that release the GIL run faster."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        for index in range(thread_count - 1):
            Thread(target=_serve_tasks, args=(self._tasks,), name=f"xfeat_{index}", daemon=True).start()
            weakref.finalize(self, self._tasks.put, None)

    def map_chunks(self, function: Callable[[slice], Result], count: int, block_size: int) -> list[Result]:
        """Call `function` in parallel on consecutive slices of `range(count)`, and return the results in order.

        Slices start at multiples of `block_size`. There is at most one for each thread, and at least one.
        """
        block_count = -(-count // block_size)
        if block_count <= 1 or self._thread_count == 1:
            return [function(slice(0, count))]
        chunk_count = min(self._thread_count, block_count)
        starts = [block_count * i // chunk_count * block_size for i in range(chunk_count)]
        return self._run_all([partial(function, chunk) for chunk in map(slice, starts, [*starts[1:], count])])

    def run_concurrently(
        self, first: Callable[[], Result], second: Callable[[], SecondResult]
    ) -> tuple[Result, SecondResult]:
        """Return `(first(), second())`. `first` runs on this thread, and `second` on another if the pool has one."""
        if self._thread_count == 1:
            return first(), second()
        first_result, second_result = self._run_all([first, second])
        return first_result, second_result

    def _run_all(self, functions: list[Callable[[], Any]]) -> list[Any]:
        """Return the results of `functions`, of which the first runs on this thread. All end before one raises."""
        queues: list[SimpleQueue[Outcome]] = []
        for function in functions[1:]:
            queues += [SimpleQueue()]
            self._tasks.put((function, queues[-1]))
        try:
            results = [functions[0]()]
        finally:
            outcomes = list(map(SimpleQueue.get, queues))
        for result, error in outcomes:
            if error is not None:
                raise error
            results += [result]
        return results


def _serve_tasks(tasks: SimpleQueue[Task | None]) -> None:
    """Run `tasks` until one is None."""
    for function, outcomes in iter(tasks.get, None):
        try:
            outcomes.put((function(), None))
        except BaseException as error:
            outcomes.put((None, error))
        del function, outcomes  # They may refer to the `Workers`, which could then never be collected.
