import weakref

from armlet.host import spares


def test_a_bursts_arenas_are_given_back_without_another_call(monkeypatch):
    monkeypatch.setattr(spares, "IDLE_SECONDS", 0.01)
    pool = spares.SpareArenas()
    burst = [pool.take() for _ in range(4)]
    references = [weakref.ref(arena) for arena in burst]
    while burst:
        pool.give(burst.pop(0))
    while len(pool) > 1:
        if timer := pool._timer:
            timer.join()
    assert [reference() is None for reference in references] == [True, True, True, False]
    assert pool.take() is references[-1]()


def test_arenas_in_steady_use_stay():
    pool = spares.SpareArenas()
    for arena in [pool.take() for _ in range(3)]:
        pool.give(arena)
    pool.trim()
    assert len(pool) == 3
