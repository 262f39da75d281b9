"""The sync of a session's folders. The test itself plays the tool, which is never stopped."""

import os
import random
import shutil
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.live_folders import Session, read_folder, read_manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="A sandbox's half runs only on Linux.")


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if os.geteuid():
        monkeypatch.setattr(os, "chown", lambda *_, **__: None)
        monkeypatch.setattr(os, "fchown", lambda *_: None)
    # On tmpfs, like a real workspace: it treats timestamps differently from a disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def session(folder):
    return Session(folder)


def write(path, data, flags):
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | flags, 0o644)
    os.write(file, data)
    os.close(file)


ACTIONS = [
    lambda path, _: write(path, os.urandom(4), os.O_TRUNC),
    lambda path, _: write(path, os.urandom(4), os.O_APPEND),
    lambda path, _: path.mkdir(parents=True),
    lambda path, _: path.mkdir(parents=True),
    lambda path, _: shutil.rmtree(path) if path.is_dir() else path.unlink(),
    lambda path, other: path.rename(other),
    lambda path, other: path.symlink_to(other.name),
    lambda path, other: os.link(other, path, follow_symlinks=False),
    lambda path, other: path.chmod(0o700 if other.name == "a" else 0o755),
    lambda path, _: os.mkfifo(path),
]


def some_path(chance):
    return "/".join(chance.choices("abc", k=chance.randint(1, 3)))


def act(root, chance):
    with suppress(OSError):
        chance.choice(ACTIONS)(root / some_path(chance), root / some_path(chance))


def assert_in_step(session):
    held = session.mirror.manifest
    assert read_manifest(session.store, held) == read_folder(session.root)
    for path, entry in held.entries.items():
        assert entry.kind == "link" or entry.mode == (session.root / path).lstat().st_mode & 0o777


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_the_store_and_the_folder_agree_once_everyone_is_quiet(folder, is_concurrent):
    for seed in range(int(os.environ.get("SEEDS", "25"))):
        chance, session, stop = random.Random(seed), Session(folder), threading.Event()

        def keep_acting(root=session.root, chance=random.Random(-seed), stop=stop):  # noqa: B008
            while is_concurrent and not stop.is_set():
                act(root, chance)

        tool = threading.Thread(target=keep_acting)
        tool.start()
        try:
            for _ in range(40):
                for _ in range(chance.randrange(4)):
                    act(session.root, chance)
                step = chance.choice(["upload", "delete", "pull", "commit", "commit"])
                if step == "upload":
                    session.ledger.upload({some_path(chance): os.urandom(4)})
                elif step == "delete":
                    session.ledger.delete(some_path(chance))
                elif step == "pull":
                    session.pull()
                else:
                    session.commit()
                    if not is_concurrent and not session.folder.has_changes():
                        assert_in_step(session)
        finally:
            stop.set()
            tool.join()
        for pipe in [path for path in session.root.rglob("*") if path.is_fifo()]:
            pipe.unlink(missing_ok=True)  # A folder that holds one cannot give way to another's file.
        session.pull()
        session.commit()
        assert_in_step(session)
        assert session.ledger.files() == read_folder(session.root), seed
        assert session.commit() is None
