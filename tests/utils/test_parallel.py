import threading
import time
from itertools import count, islice

import pytest

from mmdet_wsal.utils.parallel import WorkerPool


@pytest.mark.parametrize("worker_count", [1, 2, 4])
def test_map_chained_preserves_order_and_thread_limit(worker_count):
    thread_ids = set()

    def increment(number):
        thread_ids.add(threading.get_ident())
        time.sleep(number % 3 / 1000)
        return number + 1

    with WorkerPool(worker_count) as pool:
        assert list(pool.map(increment, pool.map(increment, range(60)))) == list(range(2, 62))
    assert len(thread_ids) <= worker_count


def test_map_two_workers_run_concurrently():
    barrier = threading.Barrier(2, timeout=20)
    with WorkerPool(2) as pool:
        assert sorted(pool.map(lambda _: barrier.wait(), range(2))) == [0, 1]


def test_map_max_pending_bounds_consumed_items():
    numbers = count()
    with WorkerPool(2) as pool:
        assert list(islice(pool.map(abs, numbers, max_pending=4), 10)) == list(range(10))
    assert next(numbers) <= 14


def test_map_exception_is_raised_after_earlier_results():
    results = []
    with WorkerPool(3) as pool, pytest.raises(ZeroDivisionError):
        results.extend(pool.map(lambda number: 6 // number, [3, 2, 0, 1]))
    assert results == [2, 3]
