import os
import re
import resource
from pathlib import Path

import pytest

# The cell sends the signal itself, from a timer, so that it comes while the next line runs.
INTERRUPT_SOON = (
    "import os, signal, threading; threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()"
)


def test_variables_last_and_are_named_when_their_names_change(kernel):
    assert kernel.run("import math\nx = 2") == {
        "exit_code": 0,
        "variables": ["math", "x"],
        "stdout": "",
        "stderr": "",
    }
    assert kernel.run("x += 1; x") == {"exit_code": 0, "stdout": "3\n", "stderr": ""}
    assert kernel.run("del x, math")["variables"] == []


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("", ""),
        ("'é'", "'é'"),
        ("\ufeffx = 1\r\nx\r\n", "1"),
        ("'é'; # Not shown.", ""),
        ("1 # Shown;", "1"),
        ("    x = 1\n    x", "1"),
        ("display(1, [2])", "1\n[2]"),
        ("__name__, __file__.endswith('/workspace/cell.py')", "('__main__', True)"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "Namespace()"),
        ("from IPython.display import *\nMarkdown('# Title')", "# Title"),
        (
            "from IPython.display import *\ndisplay(HTML('<style>a{}</style><p>a &lt; b</p><p>c</p>'))",
            "a < b\nc",
        ),
        ("%matplotlib inline\n1", "1"),
        ("name = 'a b'\n!echo '{name}' $name", "a b a b"),
        ("lines = !printf 'a\\nb'\nlist(lines)", "['a', 'b']"),
        ("%%bash\nfor n in 1 2; do echo $n; done", "1\n2"),
        ("%%capture kept\nprint(1)", ""),
        ("import asyncio\nawait asyncio.sleep(0, 5)", "5"),
        ("import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 5))\nawait task", "5"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 5))", "5"),
        ("import asyncio\na = await asyncio.sleep(0, 5)\na + asyncio.run(asyncio.sleep(0, 1))", "6"),
        (
            "import multiprocessing as m\ndef f(n): return n * 2\nwith m.Pool(2) as p: print(p.map(f, [1]))",
            "[2]",
        ),
        (
            "import concurrent.futures as c\ndef f(): return 2\n"
            "with c.ProcessPoolExecutor(1) as p: print(p.submit(f).result())",
            "2",
        ),
    ],
)
def test_a_cell_prints(kernel, code, printed):
    assert kernel.print(code) == printed


def test_timing_and_help_are_plain_text(kernel):
    assert re.fullmatch(r"CPU times: .*\nWall time: .*\n3", kernel.print("%%time\nx = 3\nx"))
    text = kernel.print("len?")
    assert "Return the number of items" in text and "\x1b" not in text
    assert "File:" not in text


def test_a_traceback_has_the_cells_lines_and_little_else(kernel):
    kernel.run("import pandas as pd\ndef load():\n    return pd.read_csv('missing.csv')")
    result = kernel.run("x = 1\nload()")

    assert (result["exit_code"], result["variables"]) == (1, ["load", "pd", "x"])
    assert result["stderr"].startswith('Traceback (most recent call last):\n  File "<cell 2>", line 2')
    assert "return pd.read_csv('missing.csv')" in result["stderr"]
    assert "more frames]" in result["stderr"] and result["stderr"].count('File "') == 4
    assert result["stderr"].endswith("No such file or directory: 'missing.csv'\n")


@pytest.mark.parametrize(
    ("code", "exit_code", "ending"),
    [
        ("x = (", 1, "SyntaxError: '(' was never closed\n"),
        ("!true\nx = (", 1, "SyntaxError: '(' was never closed\n"),
        ("pip install a\nx = (", 1, "SyntaxError: '(' was never closed\n"),
        ("x = 1\n  pip install a", 1, "IndentationError: unexpected indent\n"),
        ("pip install --no-index a; import a", 1, "Move what follows the `;` to the next line.\n"),
        ("%%time\nawait x", 1, "SyntaxError: 'await' outside function\n"),
        ("%nonsense", 1, "UsageError: Line magic function `%nonsense` not found.\n"),
        ("%%time\n1 / 0", 1, "ZeroDivisionError: division by zero\n"),
        ("import asyncio\nawait asyncio.sleep(0)\n1 / 0", 1, "ZeroDivisionError: division by zero\n"),
        ("import sys; sys.exit(3)", 3, ""),
        ("exit()\n1 / 0", 0, ""),
        ("exit('No.')", 1, "No.\n"),
        ("input()", 1, "EOFError: EOF when reading a line\n"),
        ("!echo no >&2; exit 4", 4, "no\n[The command exited with status 4.]\n"),
        ("%%bash\nexit 5", 5, "[The command exited with status 5.]\n"),
    ],
)
def test_a_cell_that_fails_says_how_and_the_kernel_goes_on(kernel, code, exit_code, ending):
    result = kernel.run(code)

    assert result["exit_code"] == exit_code
    assert result["stderr"].endswith(ending) and bool(result["stderr"]) == bool(ending)
    assert not re.search("IPython|toolset|asyncio/|ast.py|\x1b", result["stderr"])
    assert kernel.print("import sys; sys.stdin.closed") == "False"


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("%load a.py", "`%run FILE`"),
        ("%loadpy a.py", "`%run FILE`"),
        ("%pycat a.py", "`!cat FILE`"),
        ("%xdel x", "`del NAME`"),
        ("%save a.py 1", "`%%writefile FILE`"),
        ("%rerun", "`%history`"),
    ],
)
def test_a_magic_that_needs_ipythons_history_says_what_to_use(kernel, line, remedy):
    result = kernel.run(f"x = 1\n{line}")

    assert (result["exit_code"], result["stderr"].count("\n")) == (1, 1)
    assert result["stderr"].startswith(f"UsageError: `{line.split()[0]}` ") and remedy in result["stderr"]


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("pip install a>=2", "install a>=2"),
        ("\npip install a\npip3 list  # All.\nprint('''pip install b''')", "install a\nlist\npip install b"),
        ("python -m pip install a", "install a"),
        ("pip uninstall a", "uninstall a --yes"),
        ("!echo 1\nif True:\n    pip install -q 'a; b'\n2", "1\ninstall -q a; b\n2"),
        ("pip install a \\\n  b\n2", "install a b\n2"),
        ('"""\npip install a\n"""\npip install b', "install b"),
    ],
)
def test_pip_needs_no_percent_sign(kernel, tmp_path, code, printed):
    (python := tmp_path / "python").write_text('#!/bin/sh\nshift 2; echo "$@"')
    python.chmod(0o755)
    kernel.print(f"import sys; sys.executable = {str(python)!r}")

    assert kernel.print(code) == printed


@pytest.mark.parametrize(
    "line",
    ["while True: pass", "await asyncio.sleep(60)", "asyncio.run(asyncio.sleep(60))", "time.sleep(60)"],
)
def test_an_interrupt_shows_the_line_and_keeps_the_variables(kernel, line):
    result = kernel.run(f"import asyncio, time; x = 1\n{INTERRUPT_SOON}\n{line}")

    assert result["exit_code"] == 1
    assert f"line 3, in <module>\n    {line}\n" in result["stderr"]
    assert result["stderr"].endswith("KeyboardInterrupt\n")
    assert kernel.print("await asyncio.sleep(0, x), len(asyncio.all_tasks())") == "(1, 1)"


def test_an_interrupt_kills_the_command_and_not_those_in_the_background(kernel):
    kernel.print("!sleep 60 & echo $! > background")
    result = kernel.run(
        "import os\n"  # `set -m` gives each job a process group of its own, as `timeout` does.
        "!set -m; sleep 60 & echo $! > foreground; sleep 0.2; kill -INT {os.getpid()}; wait\nx = 1"
    )
    background, foreground = (
        int((kernel.workspace / name).read_text()) for name in ("background", "foreground")
    )

    assert result["stderr"].endswith("KeyboardInterrupt\n") and "x" not in result["variables"]
    assert Path(f"/proc/{background}/cmdline").read_bytes().startswith(b"sleep")
    os.kill(background, 9)
    kernel.print(
        f"import psutil, time\nend = time.monotonic() + 20\n"
        f"while psutil.pid_exists({foreground}) and open('/proc/{foreground}/cmdline').read():\n"
        "    assert time.monotonic() < end"
    )


def test_an_interrupt_between_cells_does_nothing_whatever_handler_a_cell_left(kernel):
    kernel.print("import signal; signal.signal(signal.SIGINT, signal.default_int_handler);")
    os.kill(kernel.pid, 2)
    assert kernel.print("1") == "1"


def test_a_huge_allocation_is_a_memory_error_and_a_failed_cell_holds_nothing(kernel):
    kernel.print("import numpy as np, weakref")
    result = kernel.run(
        "def work():\n    global held\n    part = np.ones(5)\n    held = weakref.ref(part)\n"
        "    np.empty(5 * 2**30, 'u1')\nwork()"
    )

    assert (result["exit_code"], result["out_of_memory"]) == (1, True)
    assert kernel.print("held() is None") == "True"
    assert len(set(resource.prlimit(kernel.pid, resource.RLIMIT_DATA))) == 1


def test_tasks_and_the_working_directory_last_between_cells(kernel):
    kernel.print("import asyncio, os\nos.makedirs('a/b')\nos.chdir('a')\nqueue = asyncio.Queue()")
    kernel.print("task = asyncio.create_task(queue.get(), name='reader')\nawait asyncio.sleep(0)\n%cd -q b")

    assert kernel.save()["threads"] == ["reader"]
    assert kernel.print("queue.put_nowait(1)\nawait task, os.getcwd()[-3:]") == "(1, 'a/b')"


def test_a_working_directory_that_is_gone_is_reported_once(kernel):
    kernel.print("import os; os.mkdir('a'); os.chdir('a')")
    (kernel.workspace / "a").rmdir()

    assert "is gone" in kernel.run("1")["stderr"]
    assert kernel.print("os.getcwd()") == repr(str(kernel.workspace))


def test_inspect_finds_the_source_of_earlier_cells(kernel):
    kernel.print("def f():\n    return 1\nclass A:\n    x = 1")
    assert kernel.print("import inspect; print(inspect.getsource(f) + inspect.getsource(A))") == (
        "def f():\n    return 1\nclass A:\n    x = 1"
    )


def test_a_file_left_open_is_flushed(kernel):
    kernel.print("log = open('log', 'w'); log.write('text');")
    assert (kernel.workspace / "log").read_text() == "text"


def test_a_file_that_cannot_be_flushed_is_named_once_and_fails_no_cell(kernel):
    result = kernel.run(
        "full = open('/dev/full', 'w'); log = open('log', 'w'); full.write('a'); log.write('b')"
    )

    assert result["exit_code"] == 0 and "`full` could not be flushed" in result["stderr"]
    assert (kernel.workspace / "log").read_text() == "b"
    kernel.print("import os; reader, writer = os.pipe(); os.close(reader); pipe = open(writer, 'wb')")
    assert "`pipe`" in kernel.run("pipe.write(b'a')")["stderr"]
    assert kernel.print("1") == "1"


def test_history_prints_the_earlier_cells(kernel):
    kernel.print("x = 1")
    kernel.print("y = 2")
    assert kernel.print("%history") == "x = 1\ny = 2"


def test_printing_works_again_after_a_cell_has_closed_stdout(kernel):
    kernel.print("import sys; sys.stdout.close()")
    assert kernel.print("1") == "1"


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_shows_all_its_columns_on_one_line(kernel, library):
    text = kernel.print(f"import {library} as it\nit.DataFrame({{f'column_{{n}}': [n] for n in range(40)}})")
    assert any(all(f"column_{n}" in line for n in range(40)) for line in text.splitlines())


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("plt.plot([1, 2]);", 1),
        ("plt.plot([1, 2]); plt.show(); plt.plot([2, 1]); plt.show()", 2),
        ("fig, ax = plt.subplots(layout='constrained'); ax.plot([1]); fig", 1),
        ("fig, ax = plt.subplots(); fig.show(); plt.show(); fig", 1),
        ("import matplotlib; matplotlib.use('Agg'); plt.plot([1]); plt.show()", 1),
        ("import pandas; pandas.Series([1]).plot();", 1),
        ("plt.plot([1]); plt.savefig('a.png'); plt.close()", 0),
        ("plt.figure();", 0),
        ("import PIL.Image; PIL.Image.new('RGB', (2, 2))", 1),
        (
            "import PIL.Image, IPython.display as d; PIL.Image.new('L', (2, 2)).save('a.png'); "
            "d.Image('a.png')",
            1,
        ),
    ],
)
def test_each_picture_comes_back_once(kernel, code, count):
    result = kernel.run(f"import matplotlib.pyplot as plt\n{code}")

    assert (result["stdout"], result["stderr"]) == ("", "")
    assert [image.data[:4] for image in result.get("images", [])] == [b"\x89PNG"] * count
    assert "images" not in kernel.run("1")


@pytest.mark.parametrize(
    "cells",
    [
        ["plt.show(); plt.savefig('late.png')"],
        ["plt.show(); plt.tight_layout(); plt.savefig('late.png')"],
        ["", "1", "plt.savefig('late.png')"],
        ["plt.figure(); plt.plot([3, 1]); plt.figure(1);", "plt.savefig('late.png')"],
    ],
)
def test_savefig_saves_the_figure_that_was_last_shown(kernel, cells):
    kernel.print("import matplotlib.pyplot as plt; plt.bar(1, 1);")
    first, *rest = cells
    *_, last = map(kernel.run, [f"plt.plot([1, 2]); plt.savefig('early.png')\n{first}", *rest])

    assert last["exit_code"] == 0 and "last shown" in last["stderr"]
    assert (kernel.workspace / "late.png").read_bytes() == (kernel.workspace / "early.png").read_bytes()
    assert kernel.print("plt.plot([5]); plt.savefig('new.png'); len(plt.gca().lines)") == "1"


@pytest.mark.parametrize("code", ["", "plt.plot([1]); plt.show(); plt.plot([2]); plt.close()"])
def test_savefig_with_nothing_to_save_fails_and_keeps_the_file(kernel, code):
    (kernel.workspace / "a.png").write_text("earlier")
    result = kernel.run(f"import matplotlib.pyplot as plt\n{code}\nplt.savefig('a.png')")

    assert result["exit_code"] == 1 and "There is no figure to save" in result["stderr"]
    assert (kernel.workspace / "a.png").read_text() == "earlier"


def test_saving_a_blank_figure_is_reported_and_displaying_one_is_not(kernel):
    kernel.print("import matplotlib.pyplot as plt; plt.figure()")
    assert "is blank" in kernel.run("plt.plot([1]); plt.show(); plt.gcf().savefig('a.png')")["stderr"]


@pytest.mark.parametrize("code", ["", "plt.tight_layout()", "plt.savefig('a.png')"])
def test_a_missing_glyph_is_reported_once_without_the_kernels_lines(kernel, code):
    stderr = kernel.run(f"import matplotlib.pyplot as plt; plt.title('売');{code}")["stderr"]
    assert stderr.count("missing from") == 1 and "toolset" not in stderr


def test_images_are_bounded_in_count_and_bytes_and_must_be_images(kernel):
    kernel.print("import os, PIL.Image, IPython.display as d")
    many = kernel.run("for n in range(23): display(PIL.Image.new('L', (1, 1), n))")
    large = kernel.run(
        "for n in range(5): display(d.Image(b'\\x89PNG\\r\\n' + os.urandom(3_000_000), format='png'))"
    )
    wrong = kernel.run("d.Image(b'<html>', format='png')")

    assert len(many["images"]) == 20 and many["stderr"].startswith("[3 image(s) left out.")
    assert len(large["images"]) == 3 and large["stderr"].startswith("[2 image(s) left out.")
    assert "images" not in wrong and "is not image/png" in wrong["stderr"]
