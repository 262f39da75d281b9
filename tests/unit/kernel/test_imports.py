import pytest


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_next_cell_gets_the_new_code_of_a_changed_module(kernel):
    write(
        kernel.workspace,
        {
            "shop/__init__.py": "",
            "shop/rates.py": "RATE = 1",
            "shop/prices.py": "from .rates import RATE\ndef price(): return RATE",
            "other.py": "state = []",
        },
    )
    kernel.print("import other, shop.prices\nfrom shop.prices import price\nother.state.append(1)")
    write(kernel.workspace, {"shop/rates.py": "RATE = 20"})

    result = kernel.run("price(), shop.prices.price(), shop.rates.RATE, other.state")
    assert result["stdout"] == "(20, 20, 20, [1])\n"
    assert "imported again" in result["stderr"]
    assert kernel.print("price()") == "20"


def test_a_module_that_changes_in_the_cell_that_imported_it_counts_too(kernel):
    kernel.print("!echo 'x = 1' > a.py\nimport a\n!echo 'x = 20' > a.py")
    assert kernel.run("a.x")["stdout"] == "20\n"


def test_a_module_that_no_longer_loads_does_not_stay_as_it_was_nor_stop_the_cell(kernel):
    write(kernel.workspace, {"a.py": "x = 1"})
    kernel.print("import a")
    write(kernel.workspace, {"a.py": "x = ("})

    result = kernel.run("!echo 'x = 2' > a.py")
    assert (result["exit_code"], result["variables"]) == (0, [])
    assert "SyntaxError" in result["stderr"]
    assert kernel.print("import a; a.x") == "2"


def test_what_is_installed_can_be_imported_at_once(kernel):
    write(kernel.home, {"project/editable.py": "x = 2"})
    assert kernel.run("import fresh")["exit_code"] == 1
    install = f"mkdir -p {kernel.site}; cd {kernel.site}; echo x = 1 > fresh.py; echo ~/project > project.pth"
    assert (
        kernel.print(f"import os; os.system({install!r})\nimport fresh, editable\nfresh.x, editable.x")
        == "(1, 2)"
    )


def test_another_version_of_an_imported_package_asks_for_one_restart(kernel):
    kernel.print("import dateutil; x = 1")
    write(kernel.site, {"unrelated.py": ""})
    assert kernel.print("x") == "1"
    write(kernel.site, {"dateutil/__init__.py": ""})

    assert kernel.run("x = 2") == {"exit_code": 0, "restart": True, "stdout": "", "stderr": ""}
    assert kernel.print("x") == "1"


def test_a_kernel_that_started_after_the_install_asks_for_no_restart(kernel):
    write(kernel.site, {"dateutil/__init__.py": ""})
    kernel.stop()
    kernel.start()

    result = kernel.run("1")
    assert result["stdout"] == "1\n" and "The kernel itself uses dateutil" in result["stderr"]


def test_an_upgrade_within_a_cell_is_reported_and_restarts_before_the_next(kernel):
    write(kernel.site, {"library.py": "version = 1"})
    kernel.print("import library")

    result = kernel.run(f"!cd {kernel.site}; echo 'version = 20' > new; mv new library.py")
    assert "library had been imported before this install" in result["stderr"]
    assert kernel.run("library.version")["restart"]
    assert kernel.sleep_and_wake() == []
    assert kernel.print("library.version") == "20"


def test_a_package_of_the_kernels_own_is_reported_and_causes_no_restart(kernel):
    kernel.print("1")
    write(kernel.site, {"traitlets/__init__.py": ""})

    result = kernel.run("1")
    assert result["stdout"] == "1\n" and "The kernel itself uses traitlets" in result["stderr"]
    assert kernel.print("1") == "1"


def test_a_workspace_module_with_the_name_of_an_imported_package_asks_for_one_restart(kernel):
    kernel.print("import dateutil")
    write(kernel.workspace, {"dateutil/__init__.py": "", "mine.py": ""})

    assert kernel.print("import mine\nimport os") == ""
    assert kernel.run("from dateutil import parser")["restart"]
    assert "restart" not in kernel.run("from dateutil import parser")


def test_an_editable_install_of_an_imported_package_asks_for_one_restart(kernel):
    kernel.print("import openpyxl")
    write(kernel.workspace, {"src/openpyxl/__init__.py": "is_mine = True"})
    write(kernel.site, {"openpyxl.pth": str(kernel.workspace / "src")})

    assert kernel.run("1")["restart"]
    assert kernel.sleep_and_wake() == []
    assert kernel.print("openpyxl.is_mine") == "True"


SHOP = """
import attrs, dataclasses, enum, functools, typing, pydantic
from . import rates
open('log', 'a').write('ran ')
T = typing.TypeVar('T')
P = typing.ParamSpec('P')
OPTIONS = {'tax': 1}
class Row(typing.TypedDict): pass
class LongRow(Row): pass
@attrs.define
class Item:
    name: str
class Size(enum.Enum):
    BIG = 1
@dataclasses.dataclass
class Box(typing.Generic[T]):
    size: Size = Size.BIG
class Order(pydantic.BaseModel):
    count: int
@functools.cache
def unit(): return 1
def price(): return OPTIONS['tax'] * rates.RATE * unit()
"""


def test_a_wake_keeps_the_state_of_the_users_modules_and_does_not_run_them(kernel):
    write(kernel.workspace, {"shop/__init__.py": SHOP, "shop/rates.py": "RATE = 1", "shop/late.py": "x = 1"})
    write(kernel.workspace, {"scripts/start.py": "open('log', 'a').write('too'); x = 1"})
    kernel.print(
        "import pickle, shop\nfrom shop import OPTIONS, Box, price\nfrom scripts.start import x\n"
        "OPTIONS['tax'] = 2; shop.rates.RATE = 5; box = Box(); order = shop.Order(count='1')"
    )
    assert kernel.sleep_and_wake() == kernel.sleep_and_wake() == []

    assert (
        kernel.print("import shop.late, scripts.start\nprice(), shop.late.x, scripts.start.x") == "(10, 1, 1)"
    )
    assert kernel.print("OPTIONS['tax'] = 3; shop.price(), type(order) is shop.Order") == "(15, True)"
    assert kernel.print("pickle.loads(pickle.dumps(box)) == shop.Box(shop.Size.BIG)") == "True"
    assert (kernel.workspace / "log").read_text() == "ran too"


@pytest.mark.parametrize("when", ["before the save", "before the wake", "after the wake"])
def test_a_changed_module_is_imported_again_across_a_wake(kernel, when):
    write(kernel.workspace, {"a.py": "def f(): return 1"})
    kernel.print("from a import f")
    for moment, step in [
        ("before the save", kernel.save),
        ("before the wake", kernel.wake),
        ("after the wake", str),
    ]:
        if moment == when:
            write(kernel.workspace, {"a.py": "def f(): return 20"})
        step()

    assert kernel.run("f()")["stdout"] == "20\n"


def test_what_a_module_of_the_users_loses_is_named_with_the_way_to_bring_it_back(kernel):
    source = "import sqlite3, gone\ndb = sqlite3.connect(':memory:')\ndef one(): return 1"
    write(kernel.workspace, {"store.py": source})
    write(kernel.site, {"gone.py": ""})
    kernel.print("import store")
    (kernel.site / "gone.py").unlink()

    assert kernel.save()["unsaved"] == ["store.db"]
    assert kernel.wake() == ["store.gone"]
    write(kernel.site, {"gone.py": ""})
    result = kernel.run("store.one(), hasattr(store, 'db')")
    assert result["stdout"] == "(1, False)\n"
    kernel.print(result["stderr"].partition("make this a cell: ")[2].rstrip("]\n"))
    assert kernel.run("store.db.total_changes")["stdout"] == "0\n"


def test_a_package_installed_into_the_workspace_is_imported_again_as_any_library(kernel):
    write(kernel.workspace, {"libs/a.py": "import threading; lock = threading.Lock()"})
    write(kernel.workspace, {"libs/a-1.dist-info/RECORD": "a.py,,"})
    kernel.print("import sys; sys.path.append('libs'); import a")

    assert kernel.sleep_and_wake() == []
    assert kernel.print("a.lock.locked()") == "False"
