from tests.support.ledger import make_call
from tests.support.stack import eventually
from toolcell_proto.calls import CallResult
from toolcell_proto.ledger.script import key


def test_a_role_gets_no_more_work_than_it_has_slots(ledger):
    worker = ledger.worker(slots=2)
    ids = [ledger.submit_call() for _ in range(5)]

    first = worker.take()
    assert [lease.id for lease in first] == ids[:2]
    first[0].finish(CallResult())
    assert [lease.id for lease in worker.take()] == ids[2:3]


def test_one_tenants_backlog_delays_another_by_one_turn(ledger):
    for number in range(30):
        ledger.submit_call("bulk", tool=f"tool_{number}")
    ledger.submit_call("quick")
    order = [call.tenant for call in ledger.worker().finish_all()]

    assert order.index("quick") <= 1
    assert len(order) == 31


def test_one_tools_backlog_delays_the_tenants_other_tools_by_one_turn(ledger):
    for _ in range(30):
        ledger.submit_call(tool="slow")
    ledger.submit_call(tool="quick")

    assert [call.tool.name for call in ledger.worker().finish_all()].index("quick") <= 1


def test_a_role_full_of_long_calls_lends_one_slot_to_another_tool(ledger):
    worker = ledger.worker(slots=2)
    for _ in range(4):
        ledger.submit_call(tool="long")
    quick = [ledger.submit_call(tool="quick") for _ in range(2)]
    assert len(worker.take()) == 2

    lent = eventually(lambda: worker.beat() and worker.take())
    assert [lease.id for lease in lent] == quick[:1]
    lent[0].finish(CallResult())
    assert [call.id for call in worker.finish_all()] == quick[1:]


def test_a_call_prefers_a_worker_that_holds_its_toolset_warm(ledger):
    workers = [ledger.worker(slots=2) for _ in range(4)]
    workers[2].beat(sandboxes={make_call("any").toolset.id: 1})

    for _ in range(3):
        ledger.submit_call()
    counts = [len(worker.take()) for worker in workers]
    assert counts[2] == 2
    assert sum(counts) == 3


def test_each_class_of_permission_goes_to_the_workers_of_its_queue(ledger):
    plain, networked = ledger.worker(queues=("plain",)), ledger.worker(queues=("network",))
    ids = [ledger.submit_call(), ledger.submit_call(network=True), ledger.submit_call(secrets=["KEY"])]

    assert [call.id for call in plain.finish_all()] == ids[:1]
    assert [call.id for call in networked.finish_all()] == ids[1:2]
    assert "no worker serves the queue 'secrets'" in ledger.desk().inspect_work(ids[2]).waiting.reason
    assert {queue.name: queue.depth for queue in ledger.desk().status().queues if queue.depth} == {
        "secrets": 1
    }


def test_a_draining_role_gets_no_work(ledger):
    draining, other = ledger.worker(slots=8), ledger.worker()
    draining.beat(slots=0)
    ledger.submit_call()

    assert (len(draining.take()), len(other.take())) == (0, 1)


def test_a_role_that_stops_reading_its_queue_gets_no_more_work(ledger):
    deaf = ledger.worker(slots=8)
    ledger.submit_call()
    deaf.beat()
    ledger.redis.hset(key("role", deaf.id), "unread_since", 0)
    deaf.beat()
    ledger.submit_call()
    assert len(deaf.take()) == 1

    deaf.beat()
    assert len(deaf.take()) == 1


def test_a_rate_limit_is_shared_by_all_orchestrators(ledger):
    orchestrators = [ledger.orchestrator() for _ in range(3)]
    jobs = [ledger.submit_job(model="google:limited") for _ in range(3)]

    allowed = [role.take()[0].begin_request(1, requests_per_minute=1) for role in orchestrators]
    assert allowed == [True, False, False]
    first, second = (score for _, score in ledger.redis.zrange(key("delayed"), 0, -1, withscores=True))
    assert second - first == 60_000
    assert sum("rate limit" in str(ledger.desk().read_job(job).waiting) for job in jobs) == 2
    assert [role.beat().held for role in orchestrators] == [1, 0, 0]


def test_a_429_pauses_that_model_for_every_job_and_no_other_model(ledger):
    orchestrator = ledger.orchestrator(slots=3)
    for model in ("google:busy", "google:busy", "google:other"):
        ledger.submit_job(model=model)
    refused, same, other = orchestrator.take()

    refused.postpone(60, "the provider's rate limit", pause_model=True)
    assert (same.begin_request(1), other.begin_request(1)) == (False, True)


def test_an_embedded_clients_work_goes_only_to_its_own_roles_while_they_live(ledger):
    own, other, shared = (ledger.orchestrator(site=site) for site in ("own", "other", ""))
    job = ledger.submit_job(site="own")
    shared.beat()
    assert not ledger.desk(site="other").adopt_job(job)
    assert (len(own.take()), other.take(), shared.take()) == (1, [], [])

    own.membership.leave(own.id)
    assert ledger.desk(site="other").adopt_job(job)
    assert [lease.id for lease in other.take()] == [job]

    other.membership.leave(other.id)
    shared.beat()
    assert [lease.id for lease in shared.take()] == [job]
