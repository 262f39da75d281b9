"""A function goes to the sandbox as its file, so it must not rely on what the program did later."""

import asyncio
import io
import os
import runpy
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from toolcell import LoadError
from toolcell.agent.toolsets import gather_toolsets
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import CallResult
from toolcell_proto.tools import ToolsetSpec
from toolcell_runner.authoring.fingerprint import observe
from toolcell_runner.authoring.loading import load_tools
from toolcell_runtime.bundles import pack

HEAD = """\
import collections, configparser, dataclasses, datetime, enum, functools, logging, os, pathlib
import pydantic, sqlite3, sys, threading, time, uuid
import shop_config
from toolcell import tool
"""
CONFIG = """\
RATE = int("1")
PLUGINS = {}
def rate(): return RATE
def set_rate(value):
    global RATE
    RATE = value
def make(account):
    from toolcell import tool
    @tool
    def f(): return account
    return f
"""
SHOP = """\
@dataclasses.dataclass
class Shop:
    account: str
    visits: int = 0
    def f(self): return self.account
    def switch(self, account): self.account = account
"""
LAZY = """\
_client = None
def client():
    global _client
    _client = _client or object()
    return _client
"""
POOL = """\
class Pool:
    def __init__(self): self._connection = None
    @property
    def connection(self):
        if self._connection is None: self._connection = sqlite3.connect(":memory:")
        return self._connection
pool = Pool()
"""
COUNTED = """\
def counted(function):
    def wrapper():
        wrapper.calls += 1
        return function()
    wrapper.calls = 0
    return wrapper
"""
DATABASE = "db = sqlite3.connect(':memory:')\ndb.execute('create table t (x)')\n"
MODEL = "class Options(pydantic.BaseModel):\n    mode: str = 'test'\noptions = Options()\n"
PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--customer')\n"


class Sent(Exception):
    """The file was accepted."""


@contextmanager
def imported_afresh(source, archive):
    """As a sandbox does it: in another folder, and with no environment or command line."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, {"HOME": "/home/tool"}, clear=True),
        patch.dict(sys.modules),
        patch.multiple(sys, argv=["runner"], path=[folder, *sys.path]),
        tarfile.open(fileobj=io.BytesIO(archive)) as tar,
    ):
        tar.extractall(folder, filter="data")
        for name in [name for name in sys.modules if name.startswith("shop_")]:
            del sys.modules[name]
        yield load_tools(Path(folder), source.modules), Path(folder)


def send(function):
    async def offload(work, *arguments):
        return work(*arguments)

    async def call(toolset, _, arguments):
        assert arguments.keys() == {"name", "again"}  # No value goes to a sandbox.
        with imported_afresh(toolset.spec.source, toolset.archive) as (tools, root):
            return CallResult(output=observe(tools, root, *toolset.spec.source.modules, **arguments))

    async def load(path, allow):
        source, archive = pack(path)
        with imported_afresh(source, archive) as (tools, _):
            specs = [each.spec for each in tools.values()]
        return AsyncToolset(services, ToolsetSpec(source=source, tools=specs), archive)

    ledger = SimpleNamespace(tenant="shop")
    services = SimpleNamespace(offload=offload, new_id=lambda *_: "1", ledger=ledger)
    with patch.object(AsyncToolset, "call", call):
        [toolset] = asyncio.run(
            gather_toolsets(SimpleNamespace(load=load, services=services), [function], [])
        )
    raise Sent(toolset.spec.source.name)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script that ends by giving `f` to an agent. `TOOL(x)` stands for a tool `f` that returns x."""

    def run(top, guarded, *, imported=False):
        lines = [
            f"@tool\ndef f(): return {line[5:-1]}" if line.startswith("TOOL(") else line
            for line in top.splitlines()
        ]
        top = HEAD + "\n".join(lines)
        if imported:
            (tmp_path / "shop_tools.py").write_text(top)
            top = "import sys, shop_tools\nfrom shop_tools import f"
        body = "".join(f"    {line}\n" for line in [*guarded.splitlines(), "send(f)"])
        (tmp_path / "prices.txt").write_text("3")
        (tmp_path / "shop_config.py").write_text(CONFIG)
        (tmp_path / "app.py").write_text(f"{top}\nif __name__ == '__main__':\n{body}")
        runpy.run_path(str(tmp_path / "app.py"), {"send": send}, "__main__")

    monkeypatch.syspath_prepend(tmp_path)
    yield run
    for name in ("shop_config", "shop_tools"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("top", "guarded", "name"),
    [
        ("RATE = 1\nTOOL(RATE)", "RATE = 2", "RATE"),
        ("TOOL(RATE)\nRATE = 1", "RATE = 2", "RATE"),
        ("TOOL(RATE)\nRATE = int('1')", "RATE = 2", "RATE"),
        ("TOOL(args)", "args = sys.argv", "args"),
        ("DB = None\nTOOL(DB)\ndef main():\n    global DB\n    DB = object()", "main()", "DB"),
        ("PRICES = {'tea': [1]}\nTOOL(PRICES)", "row = PRICES['tea']\nrow.append(2)", "PRICES"),
        ("STOCK = {}\nTOOL(STOCK.pop('tea'))", "STOCK['tea'] = 1", "STOCK"),
        ("RATE = 1\nTOOL(helper())\ndef helper(): return [RATE for _ in 'a']", "RATE = 2", "RATE"),
        ("RATE = 1\n@functools.cache\ndef helper(): return RATE\nTOOL(helper())", "RATE = 2", "RATE"),
        ("RATE = 1\nSTEPS = {'a': lambda: RATE}\nTOOL(STEPS['a']())", "RATE = 2", "RATE"),
        ("TOOL(shop_config.RATE)", "shop_config.RATE = 2", "RATE"),
        ("from shop_config import rate\nTOOL(rate())", "shop_config.set_rate(2)", "RATE"),
        ("class Settings:\n    debug = False\nTOOL(Settings.debug)", "Settings.debug = True", "debug"),
        (SHOP + "shop = Shop('a')\nf = tool(shop.f)", "shop.switch('b')", "account"),
        (SHOP + "shop = Shop('a')\nTOOL(shop)", "shop.account = 'b'", "account"),
        ("STOCK = {}\ndef add(k): STOCK[k] = 1\nTOOL(add('a') or STOCK)", "add('tea')", "STOCK"),
        ("CFG = {}\ndef set_up(c): c['m'] = 1\nTOOL(CFG)\nlen(CFG)", "set_up(CFG)", "CFG"),
        ("@functools.cache\ndef options(): return {}\nTOOL(options())", "options()['m'] = 1", "options"),
        ("NOTES = []\n@tool\ndef f(n=0):\n    NOTES.append(n)\n    return NOTES", "f(1)", "NOTES"),
        ("S = {}\n@tool\ndef f(k=0):\n    S[k] = S.get(k, 0) + 2\n    return S", "f(1)", "S"),
        ("ini = configparser.ConfigParser()\nTOOL(ini.get('a', 'b'))", "ini.read_string('[a]')", "ini"),
        (DATABASE + "TOOL(db.execute('select * from t'))", "db.execute('insert into t values (1)')", "db"),
        (
            "P = pathlib.Path(__file__).with_name('prices.txt')\nN = P.exists() and P.read_text()\nTOOL(N)",
            "",
            "N",
        ),
        ("log = logging.Logger('a')\nTOOL(log)", "log = logging.Logger('b')", "log"),
        ("RUN = uuid.uuid4()\nTOOL(RUN)", "RUN = uuid.uuid4()", "RUN"),
        (LAZY + "TOOL(client())", "_client = 'live'", "_client"),
        ("C = {'id': uuid.uuid4(), 'rate': 1}\nTOOL(C)", "row = C\nrow['rate'] = 2", "C"),
        ("def g(rows=[]): return rows\nTOOL(g())", "g().append(1)", "rows"),
        ("def g(): return 1\nTOOL(g())", "def g(): return 2", "g"),
        (MODEL + "TOOL(options.model_dump())", "options.mode = 'live'", "mode"),
        (
            "@tool\ndef f():\n    from shop_config import RATE\n    return RATE",
            "shop_config.RATE = 2",
            "RATE",
        ),
        (LAZY + "TOOL(_client)", "client()", "_client"),
        ("T = None\nTOOL(T)", "T = time.time()", "T"),
        ("T = None\nTOOL(T)\ndef main():\n    global T\n    T = time.time()", "main()", "T"),
        ("import numpy\nA = numpy.zeros(2)\nTOOL(A.sum())", "A.fill(1)", "A"),
        ("import pandas\nT = pandas.DataFrame({'a': [1]})\nTOOL(T.a)", "T.loc[0, 'a'] = 2", "T"),
        ("ids = []\nf = shop_config.make(ids)", "ids.append(1)", "account"),
        (
            "ids = []\nf = tool(functools.partial(lambda known: 1, known=ids), name='f')",
            "ids += [1]",
            "known",
        ),
    ],
)
def test_a_variable_that_the_program_changed_is_named(run, top, guarded, name):
    with pytest.raises(LoadError, match=rf"f uses `{name}`.*context="):
        run(top, guarded)


@pytest.mark.parametrize("top", ["RATE = int('1')\nTOOL(RATE)", "TOOL(RATE)\nRATE = int('1')"])
def test_so_is_one_that_was_changed_from_another_file(run, top):
    with pytest.raises(LoadError, match="`RATE`"):
        run(top, "shop_tools.RATE = 2", imported=True)


@pytest.mark.parametrize(
    ("top", "guarded"),
    [
        ("f = shop_config.make('a')", "f = shop_config.make('b')"),
        (SHOP + "f = tool(Shop('a').f)", "f = tool(Shop('b').f)"),
        ("TOOL(1)", "@tool\ndef f(): return 2"),
        ("TOOL(1)", "f = functools.cache(f)"),
        ("TOOL(1)", "send(functools.cache(f))"),
    ],
)
def test_a_tool_made_under_the_guard_is_not_taken_for_its_namesake(run, top, guarded):
    with pytest.raises(LoadError, match=r"outside the `__main__` guard"):
        run(top, guarded)


@pytest.mark.parametrize("module", ["sys.modules[__name__]", "shop_config"])
def test_a_file_edited_since_it_was_imported_is_named(run, module):
    with pytest.raises(LoadError, match=r"\.py has changed since"):
        run("TOOL(shop_config.RATE)", f"with open({module}.__file__, 'a') as file: file.write('RATE = 3')")


@pytest.mark.parametrize(
    ("top", "guarded", "source"),
    [
        ("DRY = os.getenv('SHOP_DRY') == '1'\nTOOL(DRY)", "", "`DRY`"),
        ("def read(): return os.getenv('SHOP_DRY')\nA = read()\nB = [A]\nTOOL(B)", "", "`B`"),
        ("f = tool(functools.partial(lambda a: a, a=os.environ.get('SHOP_DRY')), name='f')", "", "`a`"),
        ("TOOL(os.getenv('SHOP_DRY'))", "os.environ['SHOP_DRY'] = '0'", "SHOP_DRY"),
        (PARSER + "args = parser.parse_args()\nTOOL(args)", "", "`customer`"),
        ("C = {'dry': os.getenv('SHOP_DRY')}\nTOOL(C['dry'])", "", "`C`"),
        ("C = {'dry': os.getenv('SHOP_DRY'), 'a': 1}\nK = 'dry'\nTOOL((C['a'], C[K]))", "", "`C`"),
        ("S = set(os.getenv('SHOP_DRY', ''))\nP = '|'.join(S)\nTOOL(P)", "", "`P`"),
        ("f = tool(lambda: 1, name='f', description=os.getenv('SHOP_DRY', 'a'))", "", "description="),
    ],
)
def test_a_value_from_the_hosts_environment_or_command_line_is_named(run, monkeypatch, top, guarded, source):
    monkeypatch.setenv("SHOP_DRY", "1")
    monkeypatch.setattr(sys, "argv", ["app.py", "--customer=acme"])
    with pytest.raises(LoadError, match=rf"f .*{source}.*context="):
        run(top, guarded)


def test_a_variable_that_the_import_insists_on_is_named(run, monkeypatch):
    monkeypatch.setenv("SHOP_DRY", "1")
    with pytest.raises(LoadError, match="KeyError: 'SHOP_DRY'"):
        run("def read(): return os.environ['SHOP_DRY']\nA = read()\nB = [A]\nTOOL(B)", "")


@pytest.mark.parametrize(
    "top",
    [
        "DRY = os.getenv('SHOP_UNSET')\nTOOL(DRY)",
        "MODEL = os.getenv('SHOP_KEY')\nTOOL(1)",
        "TOOL(os.environ['SHOP_UNSET'] == 'SHOP_KEY')",
        "C = {'model': os.getenv('SHOP_KEY'), 'tax': {'vat': 1}}\nTOOL(C['tax']['vat'])",
        "os.environ['SHOP_KEY'] = 'a'\nKEY = os.getenv('SHOP_KEY')\nTOOL(KEY)",
        "from toolcell import Permissions\nKEY = os.getenv('SHOP_KEY')\n"
        "f = tool(lambda: KEY, name='f', permissions=Permissions(secrets=['SHOP_KEY']))",
    ],
)
def test_a_variable_that_is_unset_or_unused_or_reaches_the_sandbox_is_no_obstacle(run, monkeypatch, top):
    monkeypatch.setenv("SHOP_KEY", "1")
    with pytest.raises(Sent):
        run(top, "")


REGISTER = "def step(name):\n    def add(g): STEPS[name] = g\n    return add\n"


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize(
    ("top", "guarded"),
    [
        ("TOOL(1)", "result = f()"),
        (
            "D = pathlib.Path(__file__).parent\nP = [str(D / 'a'), pathlib.Path.home()]\nTOOL((D, P))",
            "",
        ),
        ("RUN = uuid.uuid4().hex\nTOOL(RUN)", ""),
        ("NOW = datetime.datetime.now()\nDAY = NOW.second\nTOOL(DAY)", ""),
        ("N = 0\n@tool\ndef f():\n    global N\n    N += 1\n    return N", "f()"),
        (COUNTED + "@counted\ndef g(): pass\nTOOL(g())", "f()"),
        ("import pandas\nT = pandas.DataFrame({'a': [1], 'b': ['x']})\nTOOL(T.a)", "f()"),
        ("LOG = []\nTOOL(LOG.append(1))", "f()"),
        ("TIMES = collections.defaultdict(list)\nTOOL(TIMES[os.name].append(1))", "f()"),
        ("HITS = collections.Counter()\nTOOL(HITS.update('a'))", "f()"),
        ("import argparse\nOPTIONS = argparse.Namespace(limit=3)\nTOOL(OPTIONS)", ""),
        ("D = collections.defaultdict(list)\nTOOL(D['a'])", "f()"),
        ("C = {}\n@tool\ndef f():\n    if 1 in C: return C[1]\n    C[1] = 2\n    return 2", "f()"),
        ("class P(enum.Flag):\n    A = 1\n    B = 2\nTOOL((P.A | P.B, P(1), P.A.name))", "f()"),
        (DATABASE + "TOOL(db.execute('select * from t'))", "f()"),
        (MODEL + "TOOL((options.model_dump(), Options()))", "f()"),
        (POOL + "TOOL(pool.connection)", "f()"),
        (
            SHOP + "shop = Shop('a')\nTOOL((shop.account, os.stat('.').visits))",
            "sys.modules[f.__module__].shop.visits = 1",
        ),
        ("START, HOME, NAN = time.time(), os.getenv('HOME'), float('nan')\nTOOL((START, HOME, NAN))", ""),
        (
            "log = logging.getLogger('shop')\nlock = threading.Lock()\nTOOL((log, lock))",
            "f()[0].setLevel(10)",
        ),
        ("CACHE = {}\nTOOL(CACHE.setdefault('a', 1))", "f()"),
        ("@functools.cache\ndef slow(): return 1\nTOOL(slow())", "f()"),
        (LAZY + "TOOL(client())", "f()"),
        (
            "SEEN = {}\ndef rate(c): return SEEN.setdefault(c, 2)\nTOOL(rate(1))",
            "rate = f.__globals__['rate']\nrate(2)",
        ),
        ("RATE = 1\nTOOL(RATE)", "if not sys.argv: RATE = 2"),
        ("TOOL(RATE)\nRATE = 1", "if not sys.argv: RATE = 2"),
        ("RATE = 1\nTOOL(RATE)\nRATE += 1", ""),
        ("TOOL((RATE, helper()))\nRATE = time.time()\ndef helper(): pass", ""),
        ("ROWS = [{}]\nTOOL(ROWS)\nfor row in ROWS: row['a'] = 1", ""),
        ("STEPS = {}\nTOOL(STEPS)\n" + REGISTER + "@step('a')\ndef first(): pass", ""),
        ("TOOL(shop_config.rate())\nshop_config.set_rate(2)", ""),
        ("RATE = 1\nTOOL([RATE for RATE in 'a'])", "RATE = 2"),
        (SHOP + "shop = Shop('a')\nf = tool(shop.f)", "f.__wrapped__.__self__.visits += 1"),
        (SHOP + "TOOL(shop.account)\nshop = Shop('a')", "other = type(f())('b')"),
        ("f = shop_config.make('a')", ""),
        ("@functools.cache\nTOOL(1)", "f()"),
        ("LOOP = []\nLOOP += [LOOP, LOOP]\nTOOL(LOOP)", ""),
        ("TOOL(1)", "with open(__file__, 'a') as file: file.write('# A comment.')"),
    ],
)
def test_an_ordinary_program_sends_the_file_that_declares_the_tool(run, top, guarded, imported):
    with pytest.raises(Sent, match="shop_tools.py" if imported else "app.py"):
        run(top, guarded, imported=imported)


@pytest.mark.parametrize(
    "top",
    [
        "PATTERN = '|'.join(WORDS)\nTOOL(PATTERN)",
        "PATTERN = '|'.join(map(str.upper, WORDS))\nTOOL(PATTERN)",
        "ROWS = [word * 2 for word in WORDS]\nTOOL(ROWS)",
        "f = tool(lambda: 1, name='f', description=' '.join(WORDS))",
    ],
)
def test_the_order_of_a_set_may_differ(run, top):
    # Both sides share this process's hash seed, so the order is made to differ in another way.
    with pytest.raises(Sent):
        run(f"WORDS = {{'a', 'b'}}\nWORDS = sorted(WORDS, reverse=sys.argv == ['runner'])\n{top}", "")


def test_a_function_with_no_file_is_explained():
    names = {}
    exec("from toolcell import tool\n@tool\ndef f(): pass", names)
    with pytest.raises(LoadError, match="no source file"):
        send(names["f"])


def test_a_program_may_import_a_folder_that_has_no_init_file(run, tmp_path):
    (tmp_path / "shop_parts").mkdir()
    (tmp_path / "shop_parts" / "rates.py").write_text("RATE = 1")
    top = "import shop_parts.rates\nTOOL(shop_parts.rates.RATE)"

    with patch.dict(sys.modules), pytest.raises(Sent):
        run(top, "")
    with patch.dict(sys.modules), pytest.raises(LoadError, match="`RATE`"):
        run(top, "shop_parts.rates.RATE = 2")
