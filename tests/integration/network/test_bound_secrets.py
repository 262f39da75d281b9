"""Secrets that the operator has bound to a host, used from real sandboxes against a server on loopback."""

import base64
import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.support.https import make_authority, web_service
from tests.support.images import node_image, programs_image
from tests.support.sessions import printed
from toolcell import code_tools
from toolcell_proto.errors import UsageError
from toolcell_runtime.bundles import pack

HERE = Path(__file__).parent
KEY, PLAIN = "sk-9fQx7Lm2/Zp4+Tt8Vw1", "pl-3Hd8Kq5Rb7Nc2Ys6"
PLACEHOLDER = "toolcell-KEY-placeholder"
LOGIN = f"Basic {base64.b64encode(f'me:{KEY}'.encode()).decode()}"
GRANTS = ["network", "secret:KEY", "secret:PLAIN"]
slow = pytest.mark.slow

SERVER = """
import json, os, sys
from urllib.request import Request, urlopen
headers = {"X-Key": os.environ["KEY"]}
for request in map(json.loads, sys.stdin):
    result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
    result["tools"] = [{"name": "fetch", "inputSchema": {"type": "object"}}]
    if request["method"] == "tools/call":
        reply = urlopen(Request(**request["params"]["arguments"], headers=headers))
        result = {"content": [{"type": "text", "text": reply.read().decode()}]}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture(scope="module")
def world(engine, start_module_stack, tmp_path_factory):
    authority, tls = make_authority(tmp_path_factory.mktemp("authority"))
    # The worker may need this machine's own authorities to reach its package index.
    if own := os.environ.get("SSL_CERT_FILE"):
        authority.write_text(authority.read_text() + Path(own).read_text())
    with web_service(tls) as service:
        image, path = programs_image(engine), [str(HERE / "resolver"), os.environ.get("PYTHONPATH")]
        environment = {
            "TOOLCELL_SECRET_KEY": KEY,
            "TOOLCELL_SECRET_HOSTS__KEY": "api.test",
            "TOOLCELL_SECRET_PLAIN": PLAIN,
            "TOOLCELL_PRIVATE_HOSTS": f"127.0.0.1:{service.port}",
            "TOOLCELL_IMAGES": image,
            "SSL_CERT_FILE": str(authority),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }
        stack = start_module_stack(env=environment, orchestrators=0)
        client, folder = stack.client(), shutil.copytree(HERE / "bound", authority.with_name("toolset"))
        (folder / "port").write_text(str(service.port))
        yield SimpleNamespace(
            stack=stack,
            client=client,
            folder=folder,
            tools=client.load(folder, allow=GRANTS),
            image=image,
            requests=service.requests,
            url=f"https://api.test:{service.port}",
            other_url=f"https://other.test:{service.port}",
        )
    assert KEY not in stack.logs()


def assert_only_the_server_sees_the_key(world, tools, client):
    result = tools.call("fetch", {"client": client, "url": f"{world.url}/gzip?key=$KEY"})
    assert (result.error, result.stderr) == (None, "")
    seen, echoed = world.requests[-1], json.loads(result.output)
    assert (seen["x-key"], seen["authorization"]) == (KEY, LOGIN)
    assert seen["target"] == f"/gzip?key={quote(KEY, safe='')}"
    assert (echoed["x-key"], echoed["target"]) == (PLACEHOLDER, f"/gzip?key={PLACEHOLDER}")
    assert base64.b64decode(echoed["authorization"].split()[1]) == f"me:{PLACEHOLDER}".encode()


@pytest.mark.parametrize("client", ["urllib", "requests", "httpx", "aiohttp", "certifi"])
def test_a_client_sends_the_value_without_seeing_it(world, client):
    assert_only_the_server_sees_the_key(world, world.tools, client)


@slow
def test_curl_and_git_send_the_value_and_trust_the_workers_authority(world):
    tools = world.client.load(world.folder, allow=GRANTS, image=world.image)
    assert_only_the_server_sees_the_key(world, tools, "curl")
    assert tools.call("fetch_with_no_secret", {"client": "curl", "url": world.url}).ok
    assert "refs/heads/main" in tools.call("fetch", {"client": "git", "url": f"{world.url}/git"}).output
    assert world.requests[-1]["authorization"] == LOGIN


@slow
@pytest.mark.timeout(900)
def test_node_sends_the_value_without_seeing_it(world, engine):
    node_image(engine)
    source, archive = pack(world.folder)
    with_node = type(source).model_validate(source.model_dump() | {"npm_packages": ()})
    assert_only_the_server_sees_the_key(
        world, world.client.load_bundle(with_node, archive, allow=GRANTS), "node"
    )


@slow
def test_a_preloaded_toolset_has_the_placeholder_from_import_on(world, tmp_path):
    (path := tmp_path / "tools.py").write_text(
        "import os\nfrom toolcell import Permissions, tool\n"
        "KEY, PID = os.getenv('KEY'), os.getpid()\n"
        "@tool(permissions=Permissions(secrets=['KEY']))\ndef show(): return [KEY, PID != os.getpid()]"
    )
    assert world.client.load(path, allow=GRANTS, preload=True).call("show").output == [PLACEHOLDER, True]


@pytest.mark.parametrize(("value", "places"), [(KEY, []), (PLAIN, ["environment", "memory", "files"])])
def test_only_an_unbound_secret_is_found_in_the_sandbox(world, value, places):
    result = world.tools.call("search", {"url": world.url, "halves": [value[:4], value[4:11]]})
    assert (result.output, world.requests[-1]["x-key"]) == (places, KEY), result.error


def test_a_redirect_to_another_host_takes_only_the_placeholder(world):
    url = f"{world.url}/redirect?{world.other_url}/?key=$KEY"
    assert world.tools.call("fetch", {"client": "urllib", "url": url}).ok
    first, second = world.requests[-2:]
    assert (first["x-key"], second["x-key"], second["target"]) == (KEY, PLACEHOLDER, f"/?key={PLACEHOLDER}")


@pytest.mark.parametrize("client", ["urllib", "requests", "httpx", "aiohttp"])
def test_a_tool_with_no_secret_trusts_the_workers_authority_and_gets_no_value(world, client):
    result = world.tools.call("fetch_with_no_secret", {"client": client, "url": world.url})
    assert (result.error, world.requests[-1]["x-key"]) == (None, PLACEHOLDER)


@slow
def test_an_mcp_server_uses_a_bound_secret(world, tmp_path):
    (script := tmp_path / "server.py").write_text(SERVER)
    result = world.client.load_mcp(str(script), allow=GRANTS).call("fetch", {"url": world.url}, approved=True)
    assert result.ok, result.error
    assert (json.loads(result.for_model())["x-key"], world.requests[-1]["x-key"]) == (PLACEHOLDER, KEY)


@slow
def test_the_command_line_shows_what_the_workers_do_with_each_secret(world, tmp_path):
    (path := tmp_path / "tools.py").write_text(
        "from toolcell import Permissions, tool\n"
        "@tool(permissions=Permissions(secrets=['KEY', 'PLAIN', 'ABSENT']))\ndef use(): ..."
    )
    clients_own = {"TOOLCELL_SECRET_HOSTS__PLAIN": "api.test", "TOOLCELL_SECRET_ABSENT": PLAIN}
    assert world.stack.cli("tools", path, env=clients_own).stdout.splitlines()[-3:] == [
        "  secret ABSENT: no worker has it for this tenant",
        "  secret KEY: a placeholder, filled in for api.test",
        "  secret PLAIN: the tool sees its value",
    ]
    [listed] = json.loads(world.stack.cli("tools", path, "--json").stdout)
    assert listed["secrets"]["KEY"] == {"sees_value": False, "hosts": ["api.test"]}


@slow
def test_the_code_tools_get_no_secret_that_is_not_bound(world):
    error = world.client.load(code_tools(allow=["secret:PLAIN"])).call("run_python", {"code": "1"}).error
    assert error.kind == "denied" and "TOOLCELL_SECRET_HOSTS__PLAIN" in error.message
    with pytest.raises(UsageError, match="TOOLCELL_SECRET_HOSTS__PLAIN"):
        world.client.session(allow=["secret:PLAIN"])


@slow
def test_a_session_keeps_using_its_placeholder_on_another_worker(world):
    fetch = f"print(json.load(urlopen(Request({world.url!r}, headers=headers)))['x-key'])"
    with world.client.session(allow=["network:api.test", "secret:KEY"]) as session:
        assert any("stand for secrets: KEY" in tool.description for tool in session.tools.tools)
        session.run_python("import json, os\nfrom urllib.request import Request, urlopen")
        session.run_python("headers = {'X-Key': os.environ['KEY']}")
        assert printed(session.run_python(fetch)) == f"{PLACEHOLDER}\n"
        [old] = world.stack.workers
        world.stack.start_role("worker")
        old.send_signal(signal.SIGTERM)
        old.wait()

        assert printed(session.run_python(fetch)) == f"{PLACEHOLDER}\n"
        result = session.run_shell(f"curl -sS -H X-Key:$KEY -d key=$KEY {world.url}")
        assert KEY not in result.for_model() and "fills in only headers and the query" in result.for_model()
        assert [request["x-key"] for request in world.requests[-3:]] == [KEY] * 3
