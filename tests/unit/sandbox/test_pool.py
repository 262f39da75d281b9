import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_proto.limits import MB
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.options import DEFAULT_SPEC
from toolcell_workers.engine.standby import Standby
from toolcell_workers.sandbox import pool as pool_module
from toolcell_workers.sandbox.pool import Pool
from toolcell_workers.sandbox.provisioner import Provisioner, SandboxKey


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


@pytest.fixture
def clock(monkeypatch):
    """The pool's time, which stands still unless it is moved, on a machine with two cores."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pool_module, "time", clock)
    monkeypatch.setattr(pool_module, "_ENOUGH_SANDBOXES", 4)
    return clock


def finish_starts():
    for thread in threading.enumerate():
        if thread.name == "sandbox start" and thread.is_alive():
            thread.join()


def use(pool, key, count=1):
    """So many calls at once."""
    members = [pool.take(key) or pool.wait_for(key, Member, lambda: False) for _ in range(count)]
    for member in members:
        pool.give_back(key, member, reusable=True)
    return members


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


def test_threads_never_share_a_sandbox_or_start_more_than_they_can_use(clock):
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


@pytest.mark.parametrize(
    ("gap_seconds", "max_idle_bytes", "expected"),
    [(0.02, 100, 1), (0.006, 100, 2), (0, 100, 4), (0, 2, 2)],
    ids=["unhurried", "until one has recovered", "until the cores are busy", "until the memory is full"],
)
def test_quick_calls_grow_the_pool(clock, gap_seconds, max_idle_bytes, expected):
    pool, started = Pool(max_idle_bytes), []
    for _ in range(300):
        member = borrow(pool, "a", lambda: started.append(Member()) or started[-1])
        pool.give_back("a", member, reusable=True)
        finish_starts()
        clock.now += gap_seconds

    assert len(started) == expected


def test_an_unused_spare_goes_before_another_toolsets_only_sandbox(clock):
    pool = Pool(max_idle_bytes=3)
    use(pool, "oldest")
    use(pool, "doubled", 2)
    clock.now += 60

    use(pool, "new")

    assert pool.counts() == {"oldest": 1, "doubled": 1, "new": 1}


def test_a_busy_toolset_keeps_its_sandboxes_at_the_cost_of_forgotten_ones(clock):
    pool = Pool(max_idle_bytes=3)
    for key in "abc":
        use(pool, key)
    clock.now += 60

    use(pool, "busy", 2)

    assert pool.counts() == {"c": 1, "busy": 2}


def new_provisioner(monkeypatch, sandbox_bytes, engine_bytes, **settings):
    monkeypatch.setattr(Provisioner, "_start", lambda *_: Mock(memory_bytes=sandbox_bytes))
    engine = Mock(containers=Mock(engine_memory_bytes=engine_bytes), standby=Standby(None))
    return Provisioner(Settings(**settings), None, engine, Mock(), None)


def lend(provisioner, toolset_id):
    key = SandboxKey(toolset_id, "tenant", "", DEFAULT_SPEC)
    sandbox = provisioner.take_warm(key) or provisioner.start_cold(key, None, MagicMock(stopped=False))
    finish_starts()
    provisioner.give_back(key, sandbox, reusable=True)
    return sandbox


def test_quick_calls_get_enough_sandboxes_to_keep_the_cores_busy(clock, monkeypatch):
    provisioner = new_provisioner(monkeypatch, MB, 8192 * MB)

    assert len({lend(provisioner, "tools") for _ in range(200)}) == 4


@pytest.mark.parametrize(
    ("engine_gb", "settings", "expected"), [(8, {}, 2), (64, {}, 4), (8, {"pool_memory": 5120 * MB}, 5)]
)
def test_idle_sandboxes_get_a_share_of_the_engines_memory(monkeypatch, engine_gb, settings, expected):
    provisioner = new_provisioner(monkeypatch, 1024 * MB, engine_gb * 1024 * MB, **settings)
    for toolset_id in "abcdefgh":
        lend(provisioner, toolset_id)

    assert len(provisioner.count_by_toolset()) == expected
