import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_workers.sandbox.pool import Pool


@dataclass(eq=False)
class Member:
    key: str = "a"
    memory_bytes: int = 1
    workspace_id: str | None = None
    discarded: bool = False

    def discard(self):
        assert not self.discarded
        self.discarded = True


def borrow(pool, key, start):
    return pool.take(key) or pool.wait_for(key, start, lambda: False)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 6), st.booleans()), max_size=15))
def test_a_sandbox_serves_one_key_and_the_idle_ones_fit_the_memory(calls):
    pool, started = Pool(max_idle_bytes=8), []
    for key, size, reusable in calls:
        member = borrow(
            pool, key, lambda key=key, size=size: started.append(Member(key, size)) or started[-1]
        )
        assert (member.key, member.discarded) == (key, False)
        pool.give_back(key, member, reusable=reusable)

        kept = [each for each in started if not each.discarded]
        assert sum(each.memory_bytes for each in kept) <= 8
        assert sum(pool.counts().values()) == len(kept)
    pool.reclaim(idle_seconds=0)
    assert all(each.discarded for each in started)


def test_threads_never_share_a_sandbox_or_start_more_than_they_can_use():
    pool, started, in_use = Pool(max_idle_bytes=100), [], set()

    def start():
        started.append(member := Member())
        return member

    def call(_):
        member = borrow(pool, "a", start)
        assert member not in in_use
        in_use.add(member)
        threading.Event().wait(0.0005)
        in_use.remove(member)
        pool.give_back("a", member, reusable=True)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(call, range(400)))

    assert 1 <= len(started) <= 8


def test_a_call_takes_a_sandbox_that_comes_back_before_its_own_has_started():
    pool, starting, finish = Pool(max_idle_bytes=100), threading.Event(), threading.Event()
    first = borrow(pool, "a", Member)

    def start_slowly():
        starting.set()
        finish.wait()
        return Member()

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(borrow, pool, "a", start_slowly)
        starting.wait()
        pool.give_back("a", first, reusable=True)
        assert waiting.result() is first
    finish.set()


def test_a_workspace_returns_to_the_sandbox_that_holds_it():
    pool = Pool(max_idle_bytes=100)
    members = [borrow(pool, "a", lambda name=name: Member(workspace_id=name)) for name in "xyz"]
    for member in members:
        pool.give_back("a", member, reusable=True)

    assert pool.take("a", "y") is members[1]


def test_a_failed_start_is_told_to_its_call_and_not_to_the_next():
    pool = Pool(max_idle_bytes=100)

    with pytest.raises(ZeroDivisionError):
        borrow(pool, "a", lambda: 1 / 0)
    assert borrow(pool, "a", Member)
