from itertools import takewhile

from tests.support.server import read_events


def test_one_stream_tells_of_every_job_and_resumes(bakery):
    with bakery.http.stream("GET", "/v1/changes") as response:
        changes = read_events(response)
        ready = next(changes)
        assert ready["type"] == "ready"
        job = bakery.submit("Done.", group="rolls")
        own = (change for change in changes if change["job_id"] == job)
        queued, running = takewhile(lambda change: change["status"] != "succeeded", own)
    assert queued == {
        "type": "status",
        "id": queued["id"],
        "job_id": job,
        "status": "queued",
        "group": "rolls",
    }

    with bakery.http.stream("GET", "/v1/changes", headers={"Last-Event-ID": queued["id"]}) as response:
        assert next(each for each in read_events(response) if each.get("job_id") == job) == running
    with bakery.http.stream("GET", "/v1/changes?after=1-0") as response:
        assert next(read_events(response))["type"] == "gap"
    bakery.send("GET", "/changes?after=yesterday", 422)
