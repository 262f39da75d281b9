import pytest

from tests.support.components import free_port
from tests.support.stack import RedisServer, Tls, run_cli
from toolcell import Agent, Client, ScriptedModel, UnavailableError, UsageError
from toolcell_runtime.settings import Settings


def test_no_redis_gives_one_message_that_hides_the_password():
    failed = run_cli("jobs", env={"TOOLCELL_REDIS_URL": f"redis://:hunter2@127.0.0.1:{free_port()}"})

    assert failed.returncode == 1
    [line] = failed.stderr.splitlines()
    assert "Cannot reach Redis at 127.0.0.1" in line
    assert "hunter2" not in line


def test_a_wrong_password_is_named(stack):
    with pytest.raises(UnavailableError, match="refused the password"):
        Client(settings=Settings(redis_url=stack.redis.url.replace(stack.redis.password, "wrong")))


@pytest.mark.parametrize("url", ["localhost:6379", "redis://:pass/word@127.0.0.1:1"])
def test_a_malformed_url_is_explained(url):
    with pytest.raises(UsageError, match="TOOLCELL_REDIS_URL"):
        Client(settings=Settings(redis_url=url))


@pytest.mark.slow
def test_a_job_runs_over_tls_and_a_role_warns_of_a_redis_that_could_lose_it(start_stack, tmp_path):
    tls = Tls(tmp_path)
    stack = start_stack(
        workers=0, orchestrators=0, redis=RedisServer(tmp_path, "--appendfsync", "everysec", tls=tls)
    )
    stack.redis.connection.acl_setuser(
        "us:er", True, passwords=["+p@ss/w#r;d"], commands=["+@all"], keys=["*"]
    )
    url = f"rediss://us%3Aer:p%40ss%2Fw%23r;d@127.0.0.1:{stack.redis.port}?db=2"
    with pytest.raises(UnavailableError, match="certificate verify failed"):
        Client(settings=Settings(redis_url=url))

    stack.env["TOOLCELL_REDIS_URL"] = f"{url}&ssl_ca_certs={tls.certificate}"
    # A role must not take these for its own.
    users_own = {"CELERY_CONFIG_MODULE": "shop.celeryconfig", "CELERY_RESULT_BACKEND": "django-db"}
    stack.start_role("orchestrator", env=users_own)
    assert stack.client().submit(Agent(ScriptedModel("Hello.")), "Hi.").result(60).text == "Hello."
    assert "appendfsync is everysec and should be always" in stack.logs()
