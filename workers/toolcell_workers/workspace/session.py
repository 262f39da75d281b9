"""Keeps a session's /workspace and the stored workspace alike, though both may change at any time."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from toolcell_proto.errors import UsageError
from toolcell_proto.sessions import NOT_COMMITTED
from toolcell_runtime.ledger.hosting import Hosting
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.manifest import (
    EMPTY,
    Entry,
    Manifest,
    is_folder,
    load_manifest,
    merge_changes,
    save_manifest,
)
from toolcell_workers.workspace.live import LiveMirror
from toolcell_workers.workspace.mirror import Collected
from toolcell_workers.workspace.report import Report, confine_links, list_changes


class SessionWorkspace:
    def __init__(self, mirror: LiveMirror, store: FileStore, hosting: Hosting) -> None:
        self.is_behind = False
        """The sandbox and the store are known to differ, so `commit` is due even if nothing new changes."""
        self.private_links: dict[str, Entry] = {}
        """Links that the sandbox has, and that a workspace may not hold."""
        self._mirror = mirror
        self._store = store
        self._hosting = hosting
        self._lock = threading.Lock()
        self._is_filled = False
        self._digest: str | None = None
        self._head = EMPTY
        self._base = EMPTY.entries
        """The base of the three-way merge between the sandbox and the store."""
        self._arrived: str | None = None
        """The head's digest ("" for no files) if all of it has reached the sandbox, and otherwise None."""
        self._pull_notices: tuple[str, ...] = ()

    def pull(self, head_hint: str | None) -> None:
        """Bring in what others have written, unless the sandbox already has the version `head_hint`.

        If the files do not fit, the first pull raises UsageError. After a later one, `commit` gives a notice
        instead, so that a call can still run and make room.
        """
        if not self._holds(head_hint):
            self.refresh()

    def commit(self, *, thorough: bool = False) -> Collected:
        """Store the session's changes. See `LiveMirror.collect` for `thorough`."""
        with self._lock:
            self.is_behind = True
            try:
                collected = self._commit(thorough)
                if collected is None:
                    self._pull()
                    collected = self._commit(thorough=False) or Collected()
            except UsageError as error:
                collected = Collected(notices=(f"{NOT_COMMITTED}. {error}",))
            return collected._replace(notices=collected.notices + self._pull_notices)

    @property
    def entries(self) -> Mapping[str, Entry]:
        """Those of the stored workspace, as the session last saw it."""
        return self._head.entries

    def share(self) -> str | None:
        """Commit while a cell runs. Returns "" if it did, the reason if it cannot, or None to try again."""
        with self._lock:
            self.is_behind = True
            try:
                if self._commit(thorough=False) is not None:
                    return ""
                self._pull()
            except UsageError as error:
                return f"{NOT_COMMITTED}. {error}"
            return None

    def refresh(self) -> None:
        """Ask the ledger for the latest version, and bring it in."""
        with self._lock:
            self._pull()

    def restore_links(self, links: Mapping[str, Entry]) -> None:
        """Put back an earlier sandbox's `private_links`, wherever the workspace still has room for them."""
        with self._lock:
            entries, locations, _ = self._mirror.manifest
            free = {
                path: link
                for path, link in links.items()
                if path not in entries
                and ("/" not in path or is_folder(entries.get(path.rpartition("/")[0])))
            }
            if free:
                self._mirror.apply(Manifest({**entries, **free}, locations))
                self.private_links = self.private_links | free

    def _holds(self, digest: str | None) -> bool:
        """It reads only flags that are set last, so it needs no lock."""
        return self._is_filled and self._arrived == (digest or "")

    def _pull(self) -> None:
        mirror, digest = self._mirror, self._hosting.read().head or None
        if self._holds(digest):
            return
        head = self._head if digest == self._digest else load_manifest(self._store, digest)
        if self._is_filled:
            self.is_behind = True  # The sandbox will not mention these changes again.
            with suppress(UsageError):  # The next commit says so.
                mirror.collect()
        mirror.committed = head
        wanted = merge_changes(self._base, mirror.manifest.entries, head.entries)
        self._head, self._digest, self._arrived, self._pull_notices = head, digest, None, ()
        try:
            mirror.apply(Manifest(wanted, {**mirror.manifest.locations, **head.locations}))
        except UsageError as error:
            if not self._is_filled:
                raise
            self._pull_notices = (
                f"/workspace lacks some changes that were made outside the session. {error}",
            )
        finally:
            # A path that could not be written keeps its old entry in the base. Otherwise the next commit
            # would take the sandbox's old version for the session's own change.
            held, self._base = mirror.manifest.entries, head.entries
            if missed := {path for path in {*wanted, *held} if wanted.get(path) != held.get(path)}:
                arrived = {path: entry for path, entry in head.entries.items() if path not in missed}
                self._base = arrived | {path: held[path] for path in missed & held.keys()}
            else:
                self._arrived = digest or ""
        self._is_filled = True

    def _commit(self, thorough: bool) -> Collected | None:
        """None if another writer has changed the workspace, or is changing it."""
        mirror, head = self._mirror, self._head
        mirror.collect(thorough=thorough)
        own = entries = self._shareable_entries()
        if not (is_whole := self._arrived is not None):
            entries = merge_changes(self._base, own, head.entries)
        collected = Collected()
        if entries != head.entries:
            manifest = Manifest.of(entries, {**mirror.manifest.locations, **head.locations})
            manifest = manifest._replace(origin=head.origin)
            digest = save_manifest(self._store, manifest)
            if not self._hosting.commit_files(self._digest, digest):
                return None
            self._digest, self._head, self._base, mirror.committed = digest, manifest, own, manifest
            self._arrived = digest if is_whole else None
            collected = Collected(list_changes(head.entries, entries), digest=digest)
        self.is_behind = bool(mirror.unread) or not is_whole
        return collected

    def _shareable_entries(self) -> dict[str, Entry]:
        held, stored = self._mirror.manifest.entries, self._head.entries
        report = Report(dict(held))
        entries = confine_links(report)
        links = {path for path, entry in entries.items() if entry.target}
        unsafe = links & self._mirror.unsafe_links
        new = {path for path in links if entries[path] != stored.get(path)}
        if new <= unsafe:
            # A stored link may be for another tool's image. Only a new link can make it lead anywhere new.
            unsafe = new
        elif any(entry.target and entry != self._base.get(path) for path, entry in stored.items()):
            unsafe |= new  # A stored link has not arrived yet, and could change where these lead.
        for path in unsafe:
            del entries[path]
        self.private_links = {path: held[path] for path in unsafe | report.dropped_links}
        return entries
