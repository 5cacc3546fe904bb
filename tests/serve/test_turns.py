import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from types import SimpleNamespace

from anybit.serve.models import turns


def test_busy_threads_never_overlap_and_get_equal_time(monkeypatch):
    """The clock moves only by each step's cost, so the machine's load does not matter."""
    clock, shared, order = [1.0], turns.Turns(), []
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    alone = threading.Lock()

    def work(cost):
        while clock[0] < 21:
            with shared.step():
                assert alone.acquire(blocking=False)
                while not shared._waiting and clock[0] < 20:  # until the other has asked too
                    threading.Event().wait(0.0001)
                clock[0] += cost
                order.append(cost)
                alone.release()
        clock[0] += 10  # so that the other waits for no more of this turn

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [0.02, 0.5]))
    quick, slow = (cost * order.count(cost) for cost in (0.02, 0.5))
    assert 0.8 < quick / slow < 1.25 and len(list(groupby(order))) > 30
