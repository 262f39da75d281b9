"""Ordinary programs behave in a sandbox as they do outside.

Outside is a container with the same programs and Docker's defaults, where a user works in their own folder.
"""

import threading
from base64 import b64encode
from unittest.mock import Mock

import pytest

from tests.support.images import programs_image
from tests.support.wheels import Index
from toolcell import code_tools
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.engine.images import Images

# Each step is a call of its own, in one workspace.
PROGRAMS = {
    "git": [
        """git init -q -b main && git config user.name A && git config user.email a@example.com
        echo one > a && echo true > run && chmod +x run && ln -s a link
        git add . && git commit -qm First && git status --short""",
        """git status --short && echo two >> a && git commit -qam Second && git gc -q && git fsck
        git clone -q . /tmp/clone && git -C /tmp/clone log --format=%s && git ls-files --stage""",
    ],
    "tar": [
        """mkdir -p /tmp/t/empty && cd /tmp/t && echo é > 'a b' && ln -s 'a b' link && chmod 640 'a b'
        touch -d 2020-01-02 'a b' && tar --xattrs -czf /tmp/t.tgz . && cd - >/dev/null
        tar -xpzf /tmp/t.tgz && stat -c '%n %a %y' 'a b'""",
        "find . -mindepth 1 -printf '%p %y %l\\n' | sort && cat link",
    ],
    "cp": [
        """mkdir -p /tmp/x/inner && echo one > /tmp/x/inner/a && ln -s inner/a /tmp/x/link
        cp -a /tmp/x/. . && cp -rp inner copy && install -m 755 link run && sync -f run""",
        "cat link copy/a && stat -c %a run && mv copy /tmp/moved && ionice -c 3 ls",
    ],
    "moving a link": [
        """mkdir /tmp/links && ln -s a /tmp/links/link && ln -s b /tmp/link
        python -c "import shutil; shutil.move('/tmp/links', '.')"
        python -c "import shutil; shutil.copy2('/tmp/link', '.', follow_symlinks=False)"
        readlink links/link link"""
    ],
    "venv and pip": [
        """python -m venv env && env/bin/pip install -q --no-index pydantic-1.0-py3-none-any.whl
        env/bin/python -c 'import pydantic; print(pydantic.VERSION)' && env/bin/pip freeze | cut -d' ' -f1""",
        """. env/bin/activate && python -c 'import pydantic; print(pydantic.VERSION)'
        python -c 'import numpy' 2>&1 | tail -1; /opt/toolcell/site/bin/numpy-config --version
        deactivate && env -i python3 -c 'import pydantic; print(pydantic.VERSION[0])'""",
    ],
    "matplotlib": [
        """python -c "import matplotlib.pyplot as p; p.plot([1, 2]); p.title('é'); p.savefig('a.png')" """,
        "sha256sum a.png",
    ],
    "sqlite": [
        """python -c "
import sqlite3
db = sqlite3.connect('a.db')
db.executescript('pragma journal_mode=wal; create table t(n); insert into t values (1), (2); vacuum')" """,
        """python -c "import sqlite3; print(*sqlite3.connect('a.db').execute('select sum(n) from t'))" """,
    ],
    "multiprocessing": [
        """cat > pools.py <<END
import multiprocessing, multiprocessing.shared_memory as shared, pydantic
def version(_):
    return pydantic.VERSION
if __name__ == '__main__':
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(version, [1]))
    with multiprocessing.Manager() as manager:
        print(manager.dict(a=1))
    shared.SharedMemory(create=True, size=10).unlink()
END
        python pools.py"""
    ],
    "the standard library": [
        """python -u - <<END
import getpass, locale, os, pty, pwd, signal, socket, ssl, subprocess, tempfile, uuid, zoneinfo
user = pwd.getpwuid(os.getuid())
print(getpass.getuser() == user.pw_name, os.access(user.pw_dir, os.W_OK), os.access(os.environ['HOME'], 2))
print(locale.setlocale(locale.LC_ALL, ''), locale.getpreferredencoding(), zoneinfo.ZoneInfo('Asia/Tokyo'))
print(tempfile.TemporaryFile().write(b'a'), oct(os.umask(0)), uuid.uuid1().version)
print(ssl.create_default_context().cert_store_stats(), socket.gethostbyname('localhost'))
print(os.isatty(pty.openpty()[1]), signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(subprocess.run('yes | head -1; timeout 0.1 sleep 9; echo \\$?; kill -INT \\$\\$', shell=True))
END"""
    ],
}


@pytest.fixture(scope="module")
def wanted(engine):
    return code_tools(["matplotlib"], image=programs_image(engine))


@pytest.fixture(scope="module")
def client(start_module_stack, wanted):
    return start_module_stack(env={"TOOLCELL_IMAGES": wanted.image}).client()


@pytest.fixture(scope="module")
def tools(client, wanted):
    return client.load_bundle(*wanted.pack())


@pytest.fixture(scope="module")
def outside(engine, wanted):
    attempt = Attempt(Mock(stopped=threading.Event(), attempt=1))
    image = Images(engine, Settings(images=[wanted.image])).ensure(wanted.pack()[0], attempt)
    container = engine.containers.run(
        image,
        ["sleep", "900"],
        user="nobody",
        environment={"LANG": "C.UTF-8"},
        network_mode="none",
        auto_remove=True,
        detach=True,
    )
    yield container
    container.kill()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    index = Index(tmp_path_factory.mktemp("index"))
    index.add_wheel("pydantic", {"pydantic.py": "VERSION = '1.0'"})
    return next(index.folder.rglob("*.whl"))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_ordinary_programs_behave_in_a_sandbox_as_they_do_outside(client, tools, outside, wheel, name):
    workspace, folder = client.workspace(files=[wheel]), f"/tmp/{name}"
    copy = 'mkdir "$1" && echo $3 | base64 -d > "$1/$2"'
    outside.exec_run(["sh", "-c", copy, "sh", folder, wheel.name, b64encode(wheel.read_bytes()).decode()])

    for step in PROGRAMS[name]:
        code, streams = outside.exec_run(["bash", "-c", step], workdir=folder, demux=True)
        stdout, stderr = ((stream or b"").decode() for stream in streams)
        result = tools.call("run_shell", {"command": step}, workspace=workspace)

        assert (code, stderr) == (0, "")
        assert (result.error or result.output) == {"exit_code": 0, "stdout": stdout, "stderr": ""}


def test_a_script_beside_matplotlib_prints_only_what_it_prints(tools):
    outputs = [tools.call("run_python", {"code": "print(1)"}).output for _ in range(2)]

    assert outputs == [{"exit_code": 0, "stdout": "1\n", "stderr": ""}] * 2
    is_ahead = tools.call("run_python", {"code": "import sys; 'matplotlib.pyplot' in sys.modules"})
    assert is_ahead.output["stdout"] == "True\n"


def test_a_script_can_choose_matplotlibs_backend_before_importing_it(tools):
    code = "import os; os.environ['MPLBACKEND'] = 'svg'; import matplotlib; print(matplotlib.get_backend())"

    assert tools.call("run_python", {"code": code}).output == {
        "exit_code": 0,
        "stdout": "svg\n",
        "stderr": "",
    }
