import os

import pytest

from toolcell_proto.errors import UsageError
from toolcell_runtime.settings import Settings, load_settings
from toolcell_workers.secrets import Secrets, check_bindings, held_secrets

VALUE = "sk-9fQx7Lm2Zp4Tt8Vw1"


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for variable in [name for name in os.environ if name.startswith("TOOLCELL_SECRET_")]:
        monkeypatch.delenv(variable)

    def read(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"TOOLCELL_SECRET_{name}", value)
        return load_settings()

    return read


def test_bindings_come_from_the_file_and_variables_and_names_keep_their_case(read, tmp_path, monkeypatch):
    (file := tmp_path / "settings.toml").write_text('[secret_hosts]\nfiled = ["a.test"]\nBOTH = "a.test"')
    monkeypatch.setenv("TOOLCELL_CONFIG", str(file))
    assert read(HOSTS__BOTH="B.test:8443, *.c.test", HOSTS__My__Key="d.test").secret_hosts == {
        "filed": ("a.test",),
        "BOTH": ("b.test:8443", "*.c.test"),
        "My__Key": ("d.test",),
    }


def test_one_variable_can_hold_the_table(read):
    assert read(HOSTS='{"Key": ["a.test"]}').secret_hosts == {"Key": ("a.test",)}


@pytest.mark.parametrize(("text", "words"), [("", "Name a host"), ("https://a.test/", "no scheme or path")])
def test_a_binding_with_no_host_is_an_error_and_not_an_unbound_secret(read, text, words):
    with pytest.raises(UsageError, match=f"TOOLCELL_SECRET_HOSTS__KEY is invalid.*{words}"):
        read(HOSTS__KEY=text)


@pytest.mark.parametrize("slip", ["HOSTS__key", "HOSTS_KEY"])
def test_a_misspelt_binding_stops_the_worker(read, slip):
    with pytest.raises(UsageError, match="TOOLCELL_SECRET_HOSTS__KEY"):
        check_bindings(read(KEY=VALUE, **{slip: "a.test"}))


def test_a_binding_is_not_itself_a_secret(read):
    settings = read(KEY=VALUE, PLAIN=VALUE, HOSTS__KEY="a.test")
    check_bindings(settings)
    assert held_secrets(settings) == {"default": {"KEY": ("a.test",), "PLAIN": ()}}
    with pytest.raises(UsageError, match=r"does not have.*restart.*`toolcell down`"):
        Secrets(["HOSTS__KEY"])


def test_a_tenant_is_told_only_of_the_secrets_within_its_ceiling(read):
    read(ACME_KEY=VALUE, KEY=VALUE)
    assert held_secrets(Settings(tenants={"acme": {"allow": ["secret:ACME_*"]}}))["acme"] == {"ACME_KEY": ()}


def test_a_bound_value_is_not_redacted_which_would_confirm_a_guess(read):
    secrets = Secrets(["KEY"], read(KEY=f"{VALUE}\n", HOSTS__KEY="a.test").secret_hosts)
    assert (secrets.for_tool, secrets.bound[0].value) == ({"KEY": "toolcell-KEY-placeholder"}, VALUE.encode())
    assert secrets.in_diagnostics.redact(f"{VALUE[:9]}...") == f"{VALUE[:9]}..."


def test_a_value_too_short_to_find_in_replies_is_refused(read):
    with pytest.raises(UsageError, match="under 8 characters"):
        Secrets(["KEY"], read(KEY="1234", HOSTS__KEY="a.test").secret_hosts)
