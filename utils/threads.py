"""Threads that overlap reading and writing with inference. OpenCV and torch both release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Event, Thread

MAX_THREAD_COUNT = 8
MAX_PREFETCH_BYTES = 128 << 20


def prefetch_items[T](items: Iterable[T], count: int) -> Generator[T]:
    """Yield `items`, none of which may be None, while another thread produces up to `count` in advance."""
    source = iter(items)
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(next, source, None) for _ in range(count))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, source, None))
            yield item


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], get_bytes: Callable[[R], int]) -> Generator[R]:
    """Yield `function` of each of `items`, in order. The larger `get_bytes` of a result, the fewer are made ahead."""
    source = iter(items)
    thread_count = min(os.cpu_count() or 1, MAX_THREAD_COUNT)
    max_bytes = 1
    with ThreadPoolExecutor(thread_count) as pool:
        pending = deque(pool.submit(function, item) for item in islice(source, 1))
        while pending:
            result = pending.popleft().result()
            max_bytes = max(max_bytes, get_bytes(result))
            depth = max(min(MAX_PREFETCH_BYTES // max_bytes, 2 * thread_count), 1)
            pending.extend(pool.submit(function, item) for item in islice(source, max(depth - len(pending), 0)))
            yield result


def iter_latest_items[T](items: Iterable[T]) -> Generator[T]:
    """Yield the newest of `items`, which another thread consumes without pause. The last item is never dropped."""
    queue: SimpleQueue[T | Exception] = SimpleQueue()
    stop = Event()

    def produce_items() -> None:
        try:
            for item in items:
                with suppress(Empty):
                    queue.get_nowait()
                queue.put(item)
                if stop.is_set():
                    break
            queue.put(StopIteration())
        except Exception as error:
            queue.put(error)

    # A daemon, so that an endless source whose iterator is never closed does not block the interpreter's exit.
    (thread := Thread(target=produce_items, daemon=True)).start()
    try:
        while not isinstance(item := queue.get(), Exception):
            yield item
        if not isinstance(item, StopIteration):
            raise item
    finally:
        stop.set()
        thread.join()


@contextmanager
def start_background_worker(count: int) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Yield a function that queues up to `count` jobs for another thread. They run in order, and exit waits for all."""
    pending: deque[Future[object]] = deque()

    def submit_job(job: Callable[[], object]) -> None:
        pending.append(pool.submit(job))
        if len(pending) > count:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as pool:
        yield submit_job
    for job in pending:
        job.result()
