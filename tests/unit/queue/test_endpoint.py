import threading
from unittest.mock import Mock

import pytest

from toolcell import UsageError
from toolcell_runtime.ledger.endpoint import Endpoint
from toolcell_runtime.ledger.sentinel import Watch


def test_a_connection_can_be_collected_in_one_thread_while_another_is_being_added():
    watch, connection = Watch(Endpoint("redis+sentinel://127.0.0.1/ledger").service), Mock()
    collector = threading.Thread(target=watch.discard, args=[connection], daemon=True)
    with watch._lock:
        collector.start()
        collector.join(30)
        assert not collector.is_alive()


def test_a_sentinel_url_keeps_the_two_logins_apart_and_out_of_its_name():
    endpoint = Endpoint(
        "rediss+sentinel://us%3Aer:p%40ss@one,two:5,[::1]:6/my%20ledger/3"
        "?sentinel_username=watcher&sentinel_password=a%26b&ssl_ca_certs=/ca.pem"
    )
    service, options = endpoint.service, endpoint.options

    assert (service.name, service.sentinels) == ("my ledger", (("one", 26379), ("two", 5), ("::1", 6)))
    assert dict(service.options) == {
        "username": "watcher",
        "password": "a&b",
        "ssl": True,
        "ssl_ca_certs": "/ca.pem",
    }
    assert [options[name] for name in ("username", "password", "db")] == ["us:er", "p@ss", 3]
    assert endpoint.name == "one,two:5,[::1]:6/my%20ledger"


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("sentinel://:hunter2@one/ledger", r"redis\+sentinel://"),
        ("redis+sentinel://:hunter2@one,two", "its Sentinels and its service"),
        ("redis+sentinel://:hunter2@one,/ledger", "its Sentinels and its service"),
        ("redis+sentinel://:hunter2@one:port/ledger", "bad port"),
        ("redis+sentinel://:hunter2@one/ledger/db", "bad port or option"),
        ("redis+sentinel://user:hunter2/more@one/ledger", "Percent-encode"),
        ("redis://:hunter2@one?sentinel_password=hunter2", "bad port or option"),
        ("redis://:hunter2@one?replica_timeout=0", "bad port or option"),
        ("redis://:hunter2@one?replica_timeout=nan", "bad port or option"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, remedy):
    with pytest.raises(UsageError, match=remedy) as refusal:
        Endpoint(url)
    assert "hunter2" not in str(refusal.value)
