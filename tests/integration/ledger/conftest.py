from contextlib import closing

import pytest

from tests.support.ledger import HandLedger
from tests.support.stack import RedisServer


@pytest.fixture(scope="package")
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"), "--appendfsync", "no")
    yield server
    server.kill()


@pytest.fixture
def ledger(redis_server):
    with closing(HandLedger(redis_server)) as ledger:
        yield ledger
