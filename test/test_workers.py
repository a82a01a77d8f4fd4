import gc
import signal
import threading
import time

import pytest

from xfeat_ros.utils.workers import Workers


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 8, 9, 100])
def test_chunks_cover_the_range_in_order_and_start_at_block_boundaries(thread_count, count):
    chunks = Workers(thread_count).map_chunks(lambda chunk: chunk, count, 8)
    assert [index for chunk in chunks for index in range(chunk.start, chunk.stop)] == list(range(count))
    assert len(chunks) == max(1, min(thread_count, -(-count // 8)))
    assert all(chunk.start % 8 == 0 for chunk in chunks)


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_index", [0, 1, 2])
def test_an_exception_is_raised_after_the_other_chunks_have_finished(error_type, failing_index):
    workers = Workers(3)
    finished_indices = []

    def run_chunk(chunk):
        if chunk.start == failing_index:
            raise error_type
        time.sleep(0.02)
        finished_indices.append(chunk.start)

    with pytest.raises(error_type):
        workers.map_chunks(run_chunk, 3, 1)
    assert len(finished_indices) == 2
    assert workers.run_concurrently(lambda: 1, lambda: 2) == (1, 2)


def test_an_interrupted_wait_leaves_no_result_for_the_next_call():
    workers = Workers(2)
    is_interrupted = threading.Event()

    def interrupt_caller():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return is_interrupted.wait(5)

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            workers.run_concurrently(lambda: None, interrupt_caller)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    is_interrupted.set()
    assert workers.run_concurrently(lambda: 1, lambda: 2) == (1, 2)


def test_threads_end_when_the_pool_is_collected_even_if_a_task_referred_to_it():
    existing_threads = set(threading.enumerate())
    workers = Workers(3)
    threads = set(threading.enumerate()) - existing_threads
    workers.map_chunks(lambda _, owner=workers: owner, 3, 1)
    del workers
    gc.collect()
    for thread in threads:
        thread.join(5)
    assert [thread.is_alive() for thread in threads] == [False, False]
