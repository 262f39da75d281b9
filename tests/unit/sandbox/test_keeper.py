import threading
from unittest.mock import Mock

from toolcell_runtime.settings import Settings
from toolcell_workers.session.hosted import Hosted
from toolcell_workers.session.keeper import Keeper


def keeper_with_unsaved_session(save, visits):
    keeper = Keeper(Settings(), lambda hostings: ["open"] * len(hostings), 2**40)
    hosted = Hosted(Mock(), Mock())
    hosted.session = Mock(link=Mock(error=None), memory_bytes=0, is_saved=False, save=save)
    hosted.visits = visits
    hosted.turn.acquire()
    keeper.hosted["id", "generation"] = hosted
    return keeper, hosted


def join_new_threads(before):
    while threads := {each for each in threading.enumerate() if each.name.startswith("session")} - before:
        threads.pop().join()


def test_a_closed_keeper_starts_no_save():
    before, save = set(threading.enumerate()), Mock(side_effect=OSError)
    keeper, hosted = keeper_with_unsaved_session(save, visits=1)
    assert keeper.drain()

    keeper.close()
    hosted.visits = 0  # Its call has been handed back, and stopped.
    join_new_threads(before)

    save.assert_not_called()


def test_a_save_that_closing_cuts_short_is_reported_as_that(caplog):
    def save(_):
        keeper.close()
        raise OSError(9, "Bad file descriptor")

    before = set(threading.enumerate())
    keeper, hosted = keeper_with_unsaved_session(save, visits=1)
    hosted.visits = 0
    keeper.drain()
    join_new_threads(before)

    assert caplog.messages == ["The worker stopped before a session was saved."]
