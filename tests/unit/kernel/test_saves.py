import json
import os
import random
import signal

import pytest

# What a first cell defines, and what must be true after a restore in a new process.
KEPT = {
    "aliases": ("a = [1]; b = a; c = {'a': a}; g = globals()", "a is b is c['a'] and g is globals()"),
    "live globals": (
        "n = 1\ndef f(): return n\nclass A:\n    def m(self): return n\nfs = [lambda: n, A().m]",
        "(n := 2) and [f(), fs[0](), fs[1]()] == [2, 2, 2]",
    ),
    "closures that share a cell": (
        "def make():\n    n = 0\n    def add(by=1, *, times=1):\n        nonlocal n; n += by * times\n"
        "    def down(k): return down(k - 1) if k else n\n    return add, down\nadd, get = make(); add()",
        "add() is None and get(3) == 2",
    ),
    "classes": (
        "import abc, functools\nclass A(abc.ABC):\n    @abc.abstractmethod\n    def m(self): return 1\n"
        "class B(A):\n    def m(self): return super().m() + 1\n    @functools.cached_property\n"
        "    def p(self): return 3\nclass S:\n    __slots__ = ('x',)\nb = B(); s = S(); s.x = 1",
        "isinstance(b, A) and type(b) is B and (b.m(), b.p, s.x) == (2, 3, 1) and A.__abstractmethods__",
    ),
    "dataclasses": (
        "import dataclasses as d\n@d.dataclass\nclass A:\n    x: int\n"
        "    y: list = d.field(default_factory=list)\n"
        "a = A(1)",
        "d.replace(a, x=2) == A(2) and repr(a) == 'A(x=1, y=[])' and d.fields(A)[0].default is d.MISSING",
    ),
    "enums": (
        "import enum\nclass P(enum.Enum):\n    A = (1, 2)\n    B = (1, 2)\n"
        "    def __init__(self, x, y): self.x = x\nclass F(enum.IntFlag):\n    R = 1\n    W = 2\n    RW = 3\n"
        "class S(enum.StrEnum):\n    A = enum.auto()\np = P.A; f = F.R | F.W; s = {S.A: 1}",
        "p is P.A is P.B is P['B'] and p.x == 1 and f is F.RW and s['a'] and list(P) == [p] and len(F) == 2",
    ),
    "pydantic": (
        "import pydantic\nclass M(pydantic.BaseModel):\n    x: int\n    @pydantic.field_validator('x')\n"
        "    @classmethod\n    def scale(cls, x): return x * k\nk = 1; m = M(x=1)",
        "(k := 2) and M(x='2').x == 4 and m.model_dump() == {'x': 1} and type(m) is M",
    ),
    "decorated functions": (
        "import contextlib, functools\n@functools.lru_cache(5)\ndef f(n): return n and n + f(n - 1)\n"
        "@contextlib.contextmanager\ndef c(): yield k\nk = 1\n@functools.singledispatch\ndef s(x): return 0\n"
        "@s.register\ndef _(x: int): return 1",
        "f(3) == 6 and f.cache_info().maxsize == 5 and c().__enter__() == 1 and (s(1), s('')) == (1, 0)",
    ),
    "attributes of a cached function": (
        "import functools\n@functools.cache\ndef f(): pass\nf.itself = f; f.__doc__ = 'Later.'",
        "f.itself is f and f.__doc__ == 'Later.'",
    ),
    "types": (
        "import collections, typing as t\nN = collections.namedtuple('N', 'x'); n = N(1); "
        "Id = t.NewType('Id', int)\n"
        "T = t.TypeVar('T')\nclass G(t.Generic[T]): pass\nclass D(t.TypedDict):\n    x: int",
        "type(n) is N and Id(1) == 1 and G[int]() and D(x=1)",
    ),
    "submodules": ("import xml.dom.minidom, os.path as p", "xml.dom.minidom.parseString and p.join"),
    "iterators": ("i = iter([1, 2, 3]); next(i); z = zip(i, 'ab')", "list(z) == [(2, 'a'), (3, 'b')]"),
    "matches": ("import re; m = re.search('(b+)', 'abbc')", "m.span(1) == (1, 3) and m.string == 'abbc'"),
    "views": (
        "import numpy as np\na = np.arange(120_000).reshape(3, -1); row = a[1]; back = a.T[::-1]\n"
        "small = np.zeros(2); dates = np.arange(99_999).astype('M8[s]'); "
        "odd = np.ones((2, 3, 4)).swapaxes(0, 1) + 1",
        "a.fill(7) or small.fill(1) or row[0] == back[0, 0] == 7 and dates[5] == np.datetime64(5, 's')"
        " and odd.shape == (3, 2, 4) and odd.sum() == 48",
    ),
    "frames that copy on write": (
        "import pandas as pd\n"
        "a = pd.DataFrame({'n': [1, 2], 'm': pd.array([1, 2]), 'c': pd.Categorical([1, 2]),"
        " 's': ['x', 'y']})\nb = a.rename(index=str); m = a['m']; i = a.set_index('m'); "
        "v = a['n'].to_numpy()",
        "a.iloc.__setitem__(0, [2, 2, 2, 'z']) or b.iloc[0].tolist() == [1, 1, 1, 'x']"
        " and m[0] == i.index[0] == v[0] == 1",
    ),
    "polars": (
        "import polars as pl; a = pl.DataFrame({'x': [1, 2]}); q = a.lazy().sum()",
        "q.collect().item() == 3",
    ),
    "a large polars frame": (
        "import polars as pl; a = b = pl.select(x=pl.int_range(5_000_000), c=pl.lit('c', pl.Categorical))",
        "a is b and a['x'].equals(pl.int_range(5_000_000, eager=True)) and a['c'].dtype == pl.Categorical",
    ),
    "a closed workbook": (
        "import pandas as pd\nwith pd.ExcelWriter('a.xlsx') as w: pd.Series([1]).to_excel(w)",
        "w.closed",
    ),
    "figures": (
        "import io, matplotlib.pyplot as plt; fig, ax = plt.subplots(); ax.plot([1]);",
        "ax in fig.axes and not fig.savefig(io.BytesIO()) and not plt.get_fignums()",
    ),
    "closed things": (
        "import concurrent.futures as c, csv, gzip, sqlite3, tempfile, zipfile\n"
        "with open('a', 'w') as f: w = csv.writer(f); d = csv.DictWriter(f, ['a'])\n"
        "with open('a') as t: r = csv.reader(t)\nwith open('a', 'rb') as b, gzip.open('g', 'w') as g: pass\n"
        "with zipfile.ZipFile('z', 'w') as z, c.ThreadPoolExecutor() as e, "
        "tempfile.NamedTemporaryFile() as n: pass\n"
        "db = sqlite3.connect(':memory:'); cursor = db.cursor(); db.close()",
        "f.name == 'a' and all(each.closed for each in (f, t, b, g, z, e, n, db, cursor, w, r))",
    ),
    "settings": (
        "import decimal, os, sys, warnings, matplotlib, pandas as pd\nos.mkdir('a'); os.chdir('a')\n"
        "os.environ['A'] = '1'; del os.environ['PYTHONUNBUFFERED']; sys.path.append('/more')\n"
        "pd.options.display.float_format = lambda x: 'F'; matplotlib.rc('lines', linewidth=9)\n"
        "decimal.getcontext().prec = 5; warnings.simplefilter('ignore')",
        "os.getcwd().endswith('/a') and os.environ['A'] and 'PYTHONUNBUFFERED' not in os.environ"
        " and '/more' in sys.path and 'F' in repr(pd.Series([1.0])) and not warnings.warn('Not shown.')"
        " and matplotlib.rcParams['lines.linewidth'] == 9 and decimal.getcontext().prec == 5",
    ),
    "names taken from libraries": (
        "import functools, os, random, sys, matplotlib, numpy as np, pandas as pd\n"
        "from random import randint\n"
        "from numpy.random import rand\nfrom os import environ\nfrom sys import modules, path\n"
        "from matplotlib import rcParams\nfrom pandas import options\nfrom functools import _NOT_FOUND\n"
        "def draw(): random.seed(1); np.random.seed(1); return randint(0, 10**9), rand()",
        "draw() == draw() and environ is os.environ and path is sys.path and modules is sys.modules"
        " and rcParams is matplotlib.rcParams and options is pd.options"
        " and _NOT_FOUND is functools._NOT_FOUND",
    ),
    "views inside other objects": (
        "import numpy as np, types\nnet = types.SimpleNamespace(all=np.zeros(4)); net.part = net.all[:2]\n"
        "rows = list(np.zeros((2, 3))); rows += [rows[0][1:], rows[1][3:]]\n"
        "a = np.zeros(3); masked = np.ma.masked_array(a, [0, 1, 0], fill_value=9)",
        "net.all.fill(1) or rows[0].fill(2) or a.fill(3)"
        " or (net.part.sum(), rows[2].sum(), masked.filled().tolist()) == (2, 4, [3, 9, 3])",
    ),
    "views of mappings": (
        "import collections, types\nd = {}\n"
        "views = d.keys(), d.values(), d.items(), types.MappingProxyType(d)\n"
        "o = collections.OrderedDict(a=1, b=2); o.move_to_end('a'); keys = o.keys()",
        "d.update(a=1) or o.update(c=3) or all(views) and list(keys) == ['b', 'a', 'c']",
    ),
    "exceptions": (
        "class E(Exception):\n    def __init__(self, n): super().__init__(f'bad {n}'); self.n = n\n"
        "class F(OSError):\n    def __init__(self, path): super().__init__(2, 'No', path)\n"
        "e = E(1); f = F('a')",
        "(str(e), e.n, f.errno, f.filename) == ('bad 1', 1, 2, 'a')",
    ),
    "hooks for new classes": (
        "class Meta(type):\n    def __init__(cls, *_, **__): seen.append(cls.__name__)\nseen = []\n"
        "class A(metaclass=Meta):\n    keys = []\n    def __init_subclass__(cls, key): A.keys.append(key)\n"
        "class B(A, key=1): pass",
        "Meta('C', (A,), {}, key=2) and (seen, A.keys) == (['A', 'B', 'C'], [1, 2])",
    ),
    "the order of a class": (
        "class A:\n    z = 1\n    class B: pass\n    a = 2",
        "[name for name in vars(A) if name[0] != '_'] == ['z', 'B', 'a'] and A.B.__qualname__ == 'A.B'",
    ),
    "the time zone": (
        "import os, time; os.environ['TZ'] = 'JST-9'; time.tzset()",
        "time.tzname[0] == 'JST'",
    ),
    "numpy's errors": ("import numpy as np; np.seterr(all='raise');", "np.geterr()['divide'] == 'raise'"),
    "future imports": ("from __future__ import annotations", "not exec('def f(x: Unknown): pass')"),
    "names with underscores": ("__version__ = '1'", "__version__"),
    "attributes of a frame": (
        "import pandas as pd; df = pd.DataFrame({'a': [1]}); df.name = 'x'",
        "df.name == 'x' and df.a[0] == 1",
    ),
    "random states": (
        "import random, numpy as np\ndef draw(): return random.random(), np.random.rand()\n"
        "random.seed(1); np.random.seed(1); first = draw(); random.seed(1); np.random.seed(1)",
        "draw() == first",
    ),
}


@pytest.mark.parametrize(("cell", "check"), KEPT.values(), ids=KEPT)
def test_it_survives_two_saves(kernel, cell, check):
    kernel.print(cell)
    assert kernel.sleep_and_wake() == []
    assert kernel.sleep_and_wake() == []
    assert kernel.print(f"bool({check})") == "True"


def test_what_cannot_outlive_the_process_is_named_and_left_as_it_was(kernel):
    kernel.print(
        "import numpy as np, socket, sqlite3, subprocess, threading\n"
        "open('a', 'w').write('1\\n2\\n'); file = open('a'); file.readline(); "
        "holder = [shared := [1], file]\n"
        "db = sqlite3.connect(':memory:'); numbers = (n for n in [1]); plug = socket.socket()\n"
        "process = subprocess.Popen('true'); mapped = np.memmap('a'); part = np.asarray(mapped)[1:]\n"
        "def query(): return db.execute('select 1').fetchone()\n"
        "threading.Thread(target=threading.Event().wait, name='waiter').start()"
    )
    saved = kernel.save()

    assert saved["unsaved"] == ["db", "file", "holder", "mapped", "numbers", "part", "plug", "process"]
    assert saved["threads"] == ["waiter"]
    assert kernel.print("file.read(), list(numbers)") == "('2\\n', [1])"
    assert kernel.wake() == []
    assert (
        kernel.print("db = sqlite3.connect(':memory:'); query(), shared, 'file' in dir()")
        == "((1,), [1], False)"
    )


def test_a_module_that_is_gone_costs_only_what_needs_it(kernel):
    kernel.site.mkdir(parents=True)
    (kernel.site / "gone.py").write_text("class A: pass")
    kernel.print(
        "import gone, numpy as np\nshared = [1]; a = gone.A(); a.x = shared; big = np.ones(99_999)\n"
        "def default(x=a): pass\ndef mention(): return a\nclass Sub(gone.A): pass\n"
        "class Holder:\n    held = a\nholder = Holder(); after = [shared, big]"
    )
    kernel.save()
    (kernel.site / "gone.py").unlink()

    assert kernel.wake() == ["Holder", "Sub", "a", "default", "gone", "holder"]
    assert (
        "[Could not load Holder, Sub, a, default, gone, holder: ModuleNotFoundError: No module named 'gone']"
        in kernel.run("1")["stderr"]
    )
    assert kernel.print("a = 5; after[0] is shared, after[1] is big, mention()") == "(True, True, 5)"


def test_a_value_that_fails_only_at_the_second_attempt_spoils_no_other(kernel):
    kernel.print(
        "import itertools\nclass Fickle:\n    def __reduce__(self): return int, (1 // (1 - next(count)),)\n"
        "count = iter(range(9)); shared = [1]; bad = [[2] * 99_999, shared, Fickle()]; "
        "good = [shared, bad[0]]"
    )
    assert kernel.sleep_and_wake() == ["bad"]
    assert kernel.print("good[0] is shared, good[1] == [2] * 99_999") == "(True, True)"


def test_tracebacks_show_the_lines_of_cells_from_before_the_save(kernel):
    kernel.print("def f():\n    return 1 / 0")
    kernel.sleep_and_wake()

    result = kernel.run("f()")
    assert '"<cell 2>", line 1' in result["stderr"] and "return 1 / 0" in result["stderr"]
    assert result["variables"] == ["f"]


def test_large_data_that_has_not_changed_is_not_sent_again_or_copied(kernel):
    kernel.print(
        "import numpy as np, os, pandas as pd, tracemalloc\nblob = os.urandom(2**21)\n"
        "df = pd.DataFrame({'x': np.random.rand(2**21), 't': np.arange(2**21).astype('M8[s]'), 's': 'a'})\n"
        "import pyarrow; few = df.head()"
    )
    kernel.save()
    assert kernel.sent_bytes > 34 * 2**20
    kernel.wake()
    kernel.print("a = 'more'; tracemalloc.start(); peak = pyarrow.default_memory_pool().max_memory()")
    kernel.save()

    assert kernel.sent_bytes < 2**18
    assert int(kernel.print("tracemalloc.get_traced_memory()[1]")) < 2**22
    assert int(kernel.print("pyarrow.default_memory_pool().max_memory() - peak")) < 2**22
    kernel.by_digest.clear()
    assert kernel.sleep_and_wake() == []
    assert kernel.print("len(df), len(blob)") == f"({2**21}, {2**21})"


@pytest.mark.parametrize("how", ["signal", "refusal"])
def test_a_save_gives_way(kernel, how):
    kernel.print("import os; data = [os.urandom(2**20) for _ in range(9)]")
    asked = []

    def put_chunk(data):
        asked.append(data)
        return os.kill(kernel.pid, signal.SIGINT) or b"" if how == "signal" else None

    kernel.put_chunk = put_chunk
    assert kernel.save()["failure"] == "interrupted"
    assert len(asked) == 1
    del kernel.put_chunk
    assert kernel.sleep_and_wake() == []


def test_a_second_signal_stops_a_save_that_is_stuck_in_an_objects_own_code(kernel):
    kernel.print(
        "import signal, time\nclass Stuck:\n    def __reduce__(self):\n"
        "        while True: signal.raise_signal(signal.SIGINT); seen.append(1)\nseen = []; stuck = Stuck()"
    )
    assert kernel.save()["failure"] == "interrupted"
    assert kernel.print("seen") == "[1]"


def test_a_save_of_another_format_is_refused(kernel):
    kernel.chunks = [json.dumps({"format": 0}).encode()]
    assert kernel.call("restore_variables")["failure"] == "unreadable"


def test_a_mapped_file_is_touched_before_a_save(kernel):
    kernel.print(
        "import numpy as np, os; m = np.memmap('m', mode='w+', shape=4); m[0] = 1; os.utime('m', (0, 0))"
    )
    kernel.save()
    assert (kernel.workspace / "m").stat().st_mtime > 0


GRAPHS = """
import threading
class Node: pass
class Stateful:
    def __getstate__(self): return [vars(self)]
    def __setstate__(self, state): vars(self).update(state[0])
class Unloadable:
    def __reduce__(self): return int, ('no number',)
class BadState:
    def __getstate__(self): return 1
    def __setstate__(self, state): raise ValueError
def enclose(parts): return lambda: parts
def build(kinds, edges):
    def make(kind):
        parts = []
        if kind in ('Node', 'Stateful'):
            node = globals()[kind](); node.parts = parts
            return node, parts
        others = {'list': parts, 'dict': {'parts': parts}, 'tuple': (parts, 1), 'closure': enclose(parts),
                  'lock': threading.Lock(), 'Unloadable': Unloadable(), 'BadState': BadState()}
        return others[kind], parts
    nodes = [make(kind) for kind in kinds]
    for number, (_, parts) in enumerate(nodes):
        parts += [number, *(nodes[target][0] for target in edges[number])]
    return [node for node, _ in nodes]
def survey(roots):
    found, pending = {}, list(roots)
    def parts_of(node):
        match node:
            case list(): return node
            case dict(): return node['parts']
            case tuple(): return node[0]
        return node() if callable(node) else node.parts
    while pending:
        number, *targets = parts_of(node := pending.pop())
        if number not in found:
            found[number] = node
            pending += targets
        assert found[number] is node
    return {n: [parts_of(each)[0] for each in parts_of(found[n])[1:]] for n in sorted(found)}
"""


@pytest.mark.parametrize("seed", range(12))
def test_exactly_the_variables_that_reach_a_failure_are_lost_and_the_rest_keep_their_shape(kernel, seed):
    draw, size = random.Random(seed), 150
    failures = [["lock"], ["Unloadable", "BadState"], ["lock", "Unloadable", "BadState"]][seed % 3]
    kinds = draw.choices(["list", "dict", "tuple", "closure", "Node", "Stateful"] * 4 + failures, k=size)
    # Edges stay within groups of ten, so that cycles are common and a failure does not reach everything.
    edges = [[n // 10 * 10 + draw.randrange(10) for _ in range(draw.randrange(4))] for n in range(size)]
    variables = draw.sample(range(size), 90)

    def reach(*pending):
        found, pending = set(), list(pending)
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                pending += edges[number]
        return found

    lost = [n for n in variables if any(kinds[each] in failures for each in reach(n))]
    kept = [n for n in variables if n not in lost]
    kernel.print(GRAPHS)
    kernel.print(
        f"nodes = build({kinds}, {edges})\nfor n in {variables}: globals()[f'v{{n}}'] = nodes[n]\ndel nodes"
    )

    assert lost and kept
    assert kernel.sleep_and_wake() == sorted(f"v{n}" for n in lost)
    assert ("ValueError" in kernel.run("")["stderr"]) or "lock" in failures
    assert kernel.print(f"survey(globals()[f'v{{n}}'] for n in {kept})") == str(
        {n: edges[n] for n in sorted(reach(*kept))}
    )
