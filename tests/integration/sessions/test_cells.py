"""Cells in a real sandbox. tests/unit/kernel has the details, with the kernel in a plain process."""

import pytest

from tests.support.package_index import serving_index
from tests.support.sessions import printed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(start_module_stack, tmp_path_factory):
    with serving_index(tmp_path_factory.mktemp("index")) as index:
        index.add_wheel("greeting", {"greeting.py": "text = 'hello'"})
        index.add_wheel("spare", {"dateutil/__init__.py": "text = 'installed'"})
        yield start_module_stack(env=index.env, orchestrators=0).client()


@pytest.fixture
def session(client):
    with client.session(["pandas", "matplotlib"], allow=["packages"], memory="512MB") as session:
        yield session


def test_an_analysts_cells_work_and_their_state_survives_a_fork(session):
    assert (
        printed(session.run_python("import sys; {'pandas', 'matplotlib.pyplot'} <= {*sys.modules}"))
        == "True\n"
    )
    chart = session.run_python(
        "import asyncio, multiprocessing, pandas as pd\n"
        "df = pd.DataFrame({f'column_{n}': range(30_000) for n in range(30)})\n"
        "def total(name): return int(df[name].sum())\n"
        "df.head().plot()\n!mkdir data\n%cd -q data\nawait asyncio.sleep(0, df.head(1))"
    )
    assert (len(chart.images), chart.output["stderr"]) == (1, "")
    assert len(printed(chart).splitlines()) == 2 and "..." not in printed(chart)

    assert session.run_python("df.merge(df, how='cross')").error.kind == "out_of_memory"
    with session.fork() as copy:
        result = copy.run_python(
            "df = df.head(3)\n"
            "with multiprocessing.Pool(1) as pool: print(pool.map(total, ['column_1']))\n!pwd"
        )
    assert (printed(result), result.lost) == ("[3]\n/workspace/data\n", None)


def test_an_installed_package_is_used_even_if_another_version_was_imported(session):
    result = session.run_python("x = [1]\n%pip install -q greeting>=1\nimport greeting\ngreeting.text")
    assert (printed(result), result.output["stderr"], result.files) == ("'hello'\n", "", ())

    printed(session.run_shell("pip install spare"))
    result = session.run_python("import dateutil; x.append(2); dateutil.text, x")
    assert (printed(result), result.output["stderr"], result.lost) == ("('installed', [1, 2])\n", "", None)


def test_a_librarys_helper_process_finds_installed_packages(session):
    result = session.run_python(  # This is how joblib starts its resource tracker.
        "%pip install -q greeting\nimport multiprocessing.util, subprocess, sys\n"
        "flags = multiprocessing.util._args_from_interpreter_flags()\n"
        "subprocess.call([sys.executable, *flags, '-c', 'import greeting'])"
    )
    assert (printed(result), result.output["stderr"]) == ("0\n", "")


def test_a_failed_import_says_that_the_shells_virtual_environment_is_not_the_kernels(session):
    assert "virtual environment" not in session.run_python("import greeting").output["stderr"]
    printed(session.run_shell("python -m venv --without-pip /tmp/env && . /tmp/env/bin/activate"))

    assert "virtual environment /tmp/env" in session.run_python("import greeting").output["stderr"]
    assert "virtual environment" not in session.run_python("1 / 0").output["stderr"]


def test_a_cell_gets_the_workspaces_code_as_it_is_now(session):
    session.files.write("prices.py", "def price(): return 1")
    assert printed(session.run_python("from prices import price; price()")) == "1\n"

    session.files.write("prices.py", "def price(): return 2")
    session.files.write("cycler.py", "text = 'mine'")  # matplotlib has imported a package of this name.
    assert printed(session.run_python("price()")) == "2\n"
    assert printed(session.run_python("import cycler; cycler.text, price()")) == "('mine', 2)\n"


def test_a_fork_does_not_run_the_workspaces_modules_again(session):
    session.files.write("start.py", "open('rows', 'w').write('id ')\nrate = 1")
    printed(session.run_python("import start; start.rate = 5; open('rows', 'a').write('1')"))

    with session.fork() as copy:
        result = copy.run_python("open('rows').read(), start.rate")
    assert (printed(result), result.output["stderr"], result.lost) == ("('id 1', 5)\n", "", None)


def test_an_editable_install_replaces_a_package_that_was_imported_ahead(session):
    session.files.write("src/cycler/__init__.py", "text = 'editable'")
    printed(session.run_python("import cycler"))
    link = "site=$(python -m site --user-site); mkdir -p $site; echo /workspace/src > $site/cycler.pth"
    printed(session.run_shell(link))  # As `pip install -e .` does.

    result = session.run_python("cycler.text")
    assert (printed(result), result.output["stderr"], result.lost) == ("'editable'\n", "", None)


def test_pgrep_in_a_cell_does_not_find_its_own_shell(session):
    assert session.run_python("!pgrep -f no-such-server || echo none").output["stdout"] == "none\n"
