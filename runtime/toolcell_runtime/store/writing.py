"""Writes a workspace's files to the caller's disk. A tool made them, so no name or link is trusted."""

import filecmp
import logging
import os
import posixpath
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.folders import GIT_LOCK, is_credential, read_link
from toolcell_runtime.store.git_controls import controls_git
from toolcell_runtime.store.git_index import clear_new_marks
from toolcell_runtime.store.git_refs import GIT_FILE, GIT_OBJECT
from toolcell_runtime.store.manifest import Entry, Manifest
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.paths import name_some, parents

logger = logging.getLogger(__name__)

BESIDE = ".from-workspace"
_KEPT_CREDENTIAL = "Kept your %s, which is likely a credential. The workspace's version is saved as %s."
_KEPT_OTHER_KIND = "Kept your %s: a file and a folder cannot share a name. The workspace's is saved as *%s."
_KEPT_FROM_GIT = "Git would run what %s holds or names, so the workspace's version is saved as %s."


def write_files(store: FileStore, manifest: Manifest, folder: Path) -> list[str]:
    """Write the files into the folder, replacing those of the same name and following no link.

    Returns the paths of the files and links that were written.
    """
    manifest = manifest._replace(entries=set_aside(manifest.entries, _clashes(manifest, folder)))
    paths: dict[str, list[str]] = {"folder": [], "file": [], "link": []}
    for path, entry in sorted(manifest.entries.items()):
        if not (entry.kind == "file" and GIT_LOCK.fullmatch(path)):
            paths[entry.kind].append(path)
    # Refs and the index come last, so that if this stops, no commit is checked out without its files.
    pointers = {path for path in paths["file"] if GIT_FILE.fullmatch(path) and not GIT_OBJECT.fullmatch(path)}
    try:
        saved = _SavedPaths(folder, _git_controls(manifest, folder))
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths["folder"]:
            if (folder / path).is_symlink():
                raise UsageError(
                    f"{folder / path} is a link, which could lead elsewhere. Use another folder."
                )
            (folder / path).mkdir(manifest.entries[path].mode | stat.S_IRWXU, exist_ok=True)
        for files in ([path for path in paths["file"] if path not in pointers], sorted(pointers)):
            for path, chunks in manifest.contents(store, files):
                _write_file(saved, path, manifest.entries[path], chunks)
        # Last, so that nothing is written through one, even on a disk that takes "A" and "a" for one name.
        targets = {path: manifest.entries[path].target for path in paths["link"]}
        if left_out := _write_links(folder, targets, saved):
            logger.warning("Left out links that would lead outside %s: %s.", folder, name_some(left_out))
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename2 or error.filename or folder}: {error.strerror}."
        ) from None
    return sorted(saved.paths() - left_out)


def names_beside(path: str) -> Iterator[str]:
    """The names for the workspace's version of a file or a branch, in the order in which they are tried."""
    return chain([path + BESIDE], (f"{path}{BESIDE}-{number}" for number in count(2)))


def free_name_beside(path: str, entries: Collection[str], is_taken: Callable[[str, str], bool]) -> str:
    return next(each for each in names_beside(path) if not (each in entries or is_taken(path, each)))


def set_aside(
    entries: Mapping[str, Entry],
    paths: Collection[str],
    is_taken: Callable[[str, str], bool] = lambda path, beside: False,
) -> Mapping[str, Entry]:
    """The same tree, with a suffix on each of these paths. A branch's name stays a valid one."""
    if not paths:
        return entries
    moved: dict[str, str] = {}
    for path in sorted(entries):  # A folder comes before all that is in it.
        parent, slash, name = path.rpartition("/")
        if path in paths:
            name = posixpath.basename(free_name_beside(path, entries, is_taken))
        moved[path] = moved.get(parent, parent) + slash + name
    return {moved[path]: entry for path, entry in entries.items()}


def _clashes(manifest: Manifest, folder: Path) -> set[str]:
    """Where one side has a file and the other a folder."""
    clashes = set()
    for path, entry in manifest.entries.items():
        with suppress(OSError):
            mode = os.lstat(f"{folder}/{path}").st_mode
            if not stat.S_ISLNK(mode) and stat.S_ISDIR(mode) != (entry.kind == "folder"):
                clashes.add(path)
    if clashes:
        logger.warning(_KEPT_OTHER_KIND, name_some(clashes), BESIDE)
    return clashes


def _git_controls(manifest: Manifest, folder: Path) -> set[str]:
    """The hooks and configs that would land within a repository that is there already."""
    return {
        path
        for path, entry in manifest.entries.items()
        if ".git" in f"{folder.name}/{path}".lower()
        and controls_git(folder.absolute() / path, entry)
        and any(_is_repository(folder / parent) for parent in ("", *parents(path)))
    }


def _is_repository(folder: Path) -> bool:
    """A bare one too."""
    return os.path.lexists(folder / ".git") or os.path.lexists(folder / "HEAD")


class _SavedPaths:
    """Keeps two files apart on a disk that ignores case or Unicode form, by numbering the later one."""

    def __init__(self, folder: Path, git_controls: set[str]) -> None:
        self.folder = folder
        self.git_controls = git_controls
        self._by_folded: defaultdict[str, list[str]] = defaultdict(list)

    def claim(self, path: str) -> str:
        stem, suffix = posixpath.splitext(path)
        names = chain([path], (f"{stem} ({number}){suffix}" for number in count(2)))
        free = next(name for name in names if not self._is_taken(name))
        if free != path:
            shown = name_some([path]), name_some([free])
            logger.warning("This disk takes %s for another file's name, so it is saved as %s.", *shown)
        self._by_folded[_fold(free)].append(free)
        return free

    def paths(self) -> set[str]:
        return set(chain.from_iterable(self._by_folded.values()))

    def _is_taken(self, path: str) -> bool:
        for other in self._by_folded[_fold(path)]:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.lstat(self.folder / path), os.lstat(self.folder / other)):
                    return True
        return False


def _fold(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


def _write_links(folder: Path, targets: Mapping[str, str], saved: _SavedPaths) -> set[str]:
    """Returns those left out because they lead outside, perhaps by way of a link that was already there."""
    root = folder.resolve()

    def leads_outside(path: str, target: str) -> bool:
        return not Path(os.path.realpath((root / path).parent / target)).is_relative_to(root)

    left_out = {path for path, to in targets.items() if to.startswith("/") or leads_outside(path, to)}
    made = {}
    for path in sorted(targets.keys() - left_out):
        is_kept = (
            (folder / path).is_file() and not (folder / path).is_symlink() and is_credential(folder, path)
        )
        is_there = (folder / path).is_symlink() and read_link(folder / path) == targets[path]
        if path in saved.git_controls and not is_there:
            logger.warning(_KEPT_FROM_GIT, name_some([path]), name_some([path + BESIDE]))
            is_kept = True
        name = saved.claim(path + BESIDE if is_kept else path)
        made[name] = targets[path]
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(targets[path])
    # Checked again, because each new link can change where the others lead.
    escaping = {name for name, target in made.items() if leads_outside(name, target)}
    for name in escaping:
        (folder / name).unlink()
    return left_out | escaping


def _write_file(saved: _SavedPaths, path: str, entry: Entry, chunks: Iterable[memoryview]) -> None:
    """Write and rename: a failure leaves the old file intact, and a link is replaced, not followed."""
    target = saved.folder / path
    temporary = target.with_name(f".toolcell-{os.urandom(8).hex()}")
    mode = entry.mode | stat.S_IRUSR
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(chunks)
        # A tool probably never saw a credential's original, so its version lacks what that holds.
        is_secret = target.is_file() and is_credential(saved.folder, path)
        if is_secret or path in saved.git_controls:
            if target.is_file() and filecmp.cmp(target, temporary, shallow=False):
                saved.claim(path)  # Not replaced, or a tool could change its mode.
                return
            notice = _KEPT_CREDENTIAL if is_secret else _KEPT_FROM_GIT
            logger.warning(notice, name_some([path]), name_some([path + BESIDE]))
            path += BESIDE
        if target.name == "index" and target.is_file() and target.with_name("HEAD").is_file():
            clear_new_marks(temporary, target)
        os.utime(temporary, ns=(entry.modified_ns, entry.modified_ns))
        temporary.replace(saved.folder / saved.claim(path))
    finally:
        temporary.unlink(missing_ok=True)
