"""What a worker's reruns are counted against."""

from toolcell_proto.calls import CallError, ErrorKind
from toolcell_workers.tasks import Tasks

FAULT = CallError(kind=ErrorKind.UNAVAILABLE, message="Away.")


def test_each_kind_of_rerun_has_its_own_count_which_nothing_else_uses_up(ledger):
    worker, tasks = ledger.worker(), Tasks(ledger.settings, None, None)
    ledger.submit_call()

    def next_lease():
        ledger.make_due("delayed")
        worker.beat()
        return worker.take()[0]

    def count_reruns(has_begun):
        count = 0
        while tasks._rerun(lease := next_lease(), FAULT, (), has_begun=has_begun):
            count += 1
        lease.give_back()
        return count

    next_lease().give_back()
    next_lease().give_back(max_lost=5)
    next_lease().retry(FAULT, 0, ())

    assert [count_reruns(has_begun) for has_begun in (False, True)] == [8, 3]
    assert next_lease().failures == 1
