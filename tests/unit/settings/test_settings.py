import os
import stat
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.settings import Settings, load_settings
from toolcell_runtime.settings.loading import MAX_FILE_BYTES
from toolcell_runtime.trust import record_trust

FILE = """
# Réglages
tenant = "équipe"
images = ["node:*"]

[ceiling]
memory = "1GB"
retries = 3

[tenants.acme]
allow = ["network:*.example.com"]
"""


@pytest.fixture(autouse=True)
def load(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("TOOLCELL_")]:
        monkeypatch.delenv(name)

    def load(file=None, **variables):
        if file is not None:
            Path("toolcell.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            record_trust(Path("toolcell.toml"), Path("toolcell.toml").read_bytes())
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"TOOLCELL_{name}", value)
            return load_settings()

    return load


def test_nothing_set_gives_the_defaults(load):
    assert load() == Settings()


@pytest.mark.parametrize("saved", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n"), FILE.strip()])
def test_the_file_is_read_as_people_save_it(load, saved):
    loaded = load(saved)
    assert (loaded.tenant, loaded.images, loaded.ceiling.retries) == ("équipe", ("node:*",), 3)
    assert loaded.tenants["acme"].allow == ("network:*.example.com",)


def test_a_variable_replaces_one_entry_of_the_file_and_leaves_the_others(load):
    ceiling = load(FILE, CEILING__RETRIES="1").ceiling
    assert (ceiling.retries, ceiling.memory) == (1, 1024 * MB)


def test_variables_hold_lists_tables_and_entries(load):
    loaded = load(
        PRIVATE_HOSTS="db:5432, cache:6379,", RATE_LIMITS='{"google:*": 60}', API_TOKENS__ACME="{odd"
    )
    assert loaded.private_hosts == ("db:5432", "cache:6379")
    assert loaded.rate_limits == {"google:*": 60}
    assert loaded.api_tokens["acme"].get_secret_value() == "{odd"


def test_an_empty_variable_is_unset_but_an_empty_allow_allows_nothing(load):
    loaded = load(REDIS_URL="", LEASE_SECONDS="", CEILING__ALLOW="")
    assert (loaded.redis_url, loaded.lease_seconds, loaded.ceiling.allow) == (None, 10, ())


@pytest.mark.parametrize("size", ["512MB", "512m", "512 MiB", "0.5GB", str(512 * MB)])
def test_sizes_count_as_a_tools_do(load, size):
    assert load(CEILING__MEMORY=size).ceiling.memory == 512 * MB


def test_secrets_and_composes_variables_are_not_settings(load):
    assert load(SECRET_API_KEY="x", COMPOSE_API_PORT="1") == Settings()


def test_another_file_can_be_named_and_must_then_exist(load, tmp_path):
    other = tmp_path / "my settings.toml"
    with pytest.raises(UsageError, match=r"my settings\.toml cannot be read"):
        load(CONFIG=str(other))
    other.write_text('tenant = "other"')
    assert load(FILE, CONFIG=str(other)).tenant == "other"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"REDIS_ULR": "hunter2"}, "TOOLCELL_REDIS_ULR is not a setting. Did you mean TOOLCELL_REDIS_URL?"),
        ({"CEILING__MEMROY": "hunter2"}, "Did you mean TOOLCELL_CEILING__MEMORY?"),
        ({"ZZZ": "hunter2"}, "These are: redis_url, home"),
        ({"LEASE_SECONDS": "hunter2"}, "TOOLCELL_LEASE_SECONDS is invalid. Input should be a valid number"),
        ({"LEASE_SECONDS": "inf"}, "TOOLCELL_LEASE_SECONDS is invalid"),
        ({"API_TOKENS": "hunter2"}, "TOOLCELL_API_TOKENS is invalid"),
        ({"API_TOKENS": '{"a": "hunter2"'}, "TOOLCELL_API_TOKENS is not valid JSON"),
        ({"TENANTS": '{"a": {"retries": -1}}'}, "`tenants.a.retries` in TOOLCELL_TENANTS is invalid"),
        ({"file": 'redis-url = "hunter2"'}, "`redis-url` in toolcell.toml is not a setting. Did you mean"),
        ({"file": "[ceiling]\nretries = -1"}, "`ceiling.retries` in toolcell.toml is invalid"),
        ({"file": 'redis_url = "hunter2'}, "toolcell.toml is not valid TOML"),
        ({"file": "a = " + "[" * 100_000}, "toolcell.toml is not valid TOML"),
        ({"file": FILE.encode("utf-16")}, "Save it as UTF-8"),
        ({"file": "#" * (MAX_FILE_BYTES + 1)}, "the limit"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_its_value_is_not_shown(load, given, message):
    with pytest.raises(UsageError) as refusal:
        load(**given)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.lists(
            st.sampled_from([*Settings.model_fields, "allow", "memory", ""]), min_size=1, max_size=3
        ).map(lambda keys: "__".join(keys).upper()),
        st.text('{}":,~/1.5eMB- é', max_size=8),
        max_size=4,
    )
)
def test_any_variables_give_settings_or_a_usage_error(load, variables):
    try:
        assert isinstance(load(**variables), Settings)
    except UsageError as error:
        assert "TOOLCELL_" in str(error)


def test_home_is_private_and_an_impossible_one_is_explained(tmp_path):
    folder = Settings(home=tmp_path / "new home").folder("logs")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, folder.parent)} == {0o700}
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Set TOOLCELL_HOME"):
        Settings(home=tmp_path / "file").folder("logs")
