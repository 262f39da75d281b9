"""Both halves of a session's folder sync, joined in one process, with a ledger of one workspace."""

import os
import queue
import stat
from types import SimpleNamespace

from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolSpec
from toolcell_runner.workspace.live import LiveFolder
from toolcell_runtime.store import FileStore, merge, upload
from toolcell_runtime.store.manifest import Manifest, load_manifest, save_manifest
from toolcell_workers.workspace import LiveMirror, SessionWorkspace


class Ledger:
    def __init__(self, store):
        self.store, self.head, self.is_busy, self.reads = store, None, False, 0

    def read(self):
        self.reads += 1
        return SimpleNamespace(head=self.head)

    def commit_files(self, base, manifest):
        if self.is_busy or base != self.head:
            return False
        self.head = manifest
        return True

    def upload(self, files):
        digest = upload(self.store, files)
        self.head = merge(self.store, self.head, digest) if self.head else digest

    def delete(self, path):
        entries, locations, _ = load_manifest(self.store, self.head)
        kept = {each: entry for each, entry in entries.items() if not f"{each}/".startswith(f"{path}/")}
        self.head = save_manifest(self.store, Manifest(kept, locations))

    def files(self):
        return read_manifest(self.store, load_manifest(self.store, self.head))


class Session:
    def __init__(self, folder, ledger=None, disk_bytes=8 * MB):
        self.ledger = ledger or Ledger(FileStore(str(folder / "store")))
        self.store = self.ledger.store
        self.root = folder / os.urandom(4).hex()
        self.root.mkdir()
        self.moved_bytes = 0
        self.on_payload = lambda: None
        """Called whenever the sandbox has sent something, or is about to get something."""
        self._replies = queue.SimpleQueue()
        self.folder = LiveFolder(str(self.root), self._reply)
        tool = ToolSpec(name="run_python", disk_bytes=disk_bytes)
        self.mirror = LiveMirror(self.store, self._send, lambda: self._replies.get(timeout=30), tool)
        self.workspace = SessionWorkspace(self.mirror, self.store, self.ledger)

    def pull(self):
        self.workspace.pull(self.ledger.head)

    def commit(self):
        """As after a call: only if there is reason to."""
        return self.workspace.commit() if self.folder.has_changes() or self.workspace.is_behind else None

    def close(self):
        """A user may have as few as 128 inotify instances, and only a supervisor's exit frees its own."""
        for descriptor in (self.folder._tree._root, self.folder._tree._watcher._descriptor):
            if descriptor >= 0:
                os.close(descriptor)

    def _send(self, payload):
        self.moved_bytes += len(payload)
        self.on_payload()
        self.folder.receive(payload)

    def _reply(self, payload):
        self.moved_bytes += len(payload)
        self.on_payload()
        self._replies.put(payload)


def read_manifest(store, manifest):
    """Each path with a file's bytes, a link's target, or None for a folder."""
    return {
        path: {"file": b"".join(chunks), "link": manifest.entries[path].target, "folder": None}[
            manifest.entries[path].kind
        ]
        for path, chunks in manifest.contents(store, manifest.entries)
    }


def read_folder(root, prefix=""):
    """The same for a real folder, without its pipes."""
    tree = {}
    for path in root.iterdir():
        mode, name = path.lstat().st_mode, prefix + path.name
        if stat.S_ISDIR(mode):
            tree |= {name: None, **read_folder(path, f"{name}/")}
        elif not stat.S_ISFIFO(mode):
            tree[name] = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes()  # noqa: PTH115
    return tree
