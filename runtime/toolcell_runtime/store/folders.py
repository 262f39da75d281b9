"""What goes into a workspace from a file or a folder on the caller's disk."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from toolcell_proto.errors import UsageError
from toolcell_runtime import credentials
from toolcell_runtime.store.git_index import GitIndex, find_index, read_pointer
from toolcell_runtime.store.manifest import FOLDER, Entry
from toolcell_runtime.store.objects import sha256
from toolcell_runtime.store.paths import confine_link, name_some, parents

_GIT_REF = re.compile(r"\.git/(.+/)?refs/")
GIT_LOCK = re.compile(r"(.*/)?\.git/.+\.lock")
"""A lock belongs to a process on its own side. On the other, it would stop Git until someone removed it."""


class Substitute(NamedTuple):
    """What goes in for a file that may hold a secret, or for an index that lists what was left out."""

    original: Path
    content: bytes


Source = Entry | Path | Substitute | IO[bytes]


class Checkout(NamedTuple):
    """A repository among the uploaded folders."""

    prefix: str
    """What its files' paths in the workspace start with."""
    index_path: str
    """In the workspace."""
    git_index: GitIndex


@dataclass
class Omissions:
    """What was left out, by its path in the workspace."""

    credentials: set[str] = field(default_factory=set)
    local_changes: set[str] = field(default_factory=set)
    git_logins: set[str] = field(default_factory=set)
    environments: set[str] = field(default_factory=set)
    git_pointers: set[str] = field(default_factory=set)
    specials: set[str] = field(default_factory=set)
    tracked: set[str] = field(default_factory=set)
    """Those that Git will take for deleted, since the index could not be marked."""

    def notices(self) -> Iterator[str]:
        if self.credentials:
            yield (
                f"Left out of the workspace, as likely credentials: {name_some(self.credentials)}. "
                "To let tools and the model read such a file, name the file itself."
            )
        if self.local_changes:
            yield (
                f"Left your changes out of likely credentials: {name_some(self.local_changes)}. "
                "The workspace has Git's version. To pass yours, name the file itself."
            )
        if self.git_logins:
            yield f"Left the logins out of the workspace's copy of {name_some(self.git_logins)}."
        if self.environments:
            yield (
                "Left out virtual environments, which work only where they were made: "
                f"{name_some(self.environments)}. To send one anyway, name the folder itself."
            )
        if self.git_pointers:
            yield (
                "Left out pointers to Git's files that would lead nowhere in a sandbox: "
                f"{name_some(self.git_pointers)}. To use Git there, pass a whole clone."
            )
        if self.specials:
            yield f"Left out special files, and links that lead outside: {name_some(self.specials)}."
        if self.tracked:
            yield (
                f"Git tracks {name_some(self.tracked)}, so a commit in the sandbox may record it as "
                "deleted. Yours stays, and `git add` tracks it again."
            )


def read_path(
    name: str, path: Path, omissions: Omissions, checkouts: list[Checkout]
) -> Iterator[tuple[str, Source]]:
    """The file, or the folder and what is in it, each with its path in the workspace."""
    if not stat.S_ISDIR(path.stat().st_mode):
        if not path.is_file():
            raise UsageError(f"{path} is neither a file nor a folder. Save its content to a file first.")
        yield name, path
        return
    if name:
        yield name, FOLDER._replace(mode=copy_mode(path.stat()))
    root, prefix = path.resolve(), f"{name}/" if name else ""
    wants_credentials = credentials.is_credential_name(path.name)
    folders: list[tuple[str, GitIndex | None]] = [("", None)]
    while folders:
        folder, git_index = folders.pop()
        if found := find_index(root / folder, root):
            git_index, index_folder = found, found.file.parent.resolve().relative_to(root)
            checkouts.append(Checkout(prefix + folder, prefix + (index_folder / "index").as_posix(), found))
        for child in sorted(os.scandir(root / folder), key=lambda child: child.name):
            inner = folder + child.name
            if GIT_LOCK.fullmatch(inner):
                continue
            is_secret = not wants_credentials and is_credential(root, inner)
            # A tracked credential is in `.git` anyway. Left out, a commit in the sandbox would delete it.
            if is_secret and not (git_index and git_index.tracks(Path(child))):
                omissions.credentials.add(prefix + inner)
            elif is_secret and git_index and child.is_file(follow_symlinks=False):
                yield from _tracked_version(prefix + inner, Path(child), git_index, omissions)
            elif _is_environment(child, git_index):
                omissions.environments.add(prefix + inner)
            elif _is_stray_git_pointer(child, root):
                omissions.git_pointers.add(prefix + inner)
            elif child.is_dir(follow_symlinks=False):
                folders.append((f"{inner}/", git_index))
                yield prefix + inner, FOLDER._replace(mode=copy_mode(child.stat()))
            elif child.is_file(follow_symlinks=False):
                yield prefix + inner, _file(prefix + inner, Path(child), omissions)
            elif child.is_symlink() and (target := confine_link(inner, read_link(Path(child)), str(root))):
                yield prefix + inner, Entry("link", target=target)
            else:
                omissions.specials.add(prefix + inner)


def mark_left_out(checkout: Checkout, sources: dict[str, Source], omissions: Omissions) -> None:
    """Have Git skip the tracked files that were left out, or a commit in the sandbox would delete them."""
    left_out = omissions.credentials | omissions.environments | omissions.specials
    if not left_out or not isinstance(sources.get(checkout.index_path), Path):
        return
    names = set()
    for entry in checkout.git_index.entries() or ():
        path = checkout.prefix + entry.name
        is_missing = path not in sources and not left_out.isdisjoint((path, *parents(path)))
        # If the caller has named a link too, its target went in, which Git would commit in its place.
        if (is_missing or path in omissions.specials) and not entry.is_skipped:
            if entry.has_conflict:  # Git cannot mark it.
                omissions.tracked.add(path)
            else:
                names.add(entry.name)
    if names and (content := checkout.git_index.marked(names, skip=True)):
        sources[checkout.index_path] = Substitute(checkout.git_index.file, content)
    else:
        omissions.tracked |= {checkout.prefix + name for name in names}


def read_link(path: Path) -> str:
    return os.readlink(path)  # noqa: PTH115 - A `Path` would drop "./" and a final "/".


def copy_mode(status: os.stat_result) -> int:
    """The original's permissions, but always writable by the owner and never by others."""
    return status.st_mode & 0o755 | (0o700 if stat.S_ISDIR(status.st_mode) else 0o600)


def is_credential(root: Path, path: str) -> bool:
    """Whether the file or folder at this path under `root` is, or is inside, a likely credential."""
    whole = f"{root.name}/{path}"
    if _GIT_REF.search(whole):  # A branch may have any name.
        return False
    if any(map(credentials.is_credential_name, path.split("/"))):
        return True
    status = (root / path).lstat()
    if not stat.S_ISREG(status.st_mode):
        return False
    is_small = status.st_size <= credentials.HEAD_BYTES  # A larger file is judged by its path alone.
    return credentials.is_credential_file(whole, (root / path).read_bytes() if is_small else b"")


def path_digest(path: Path) -> str:
    return sha256(os.fsencode(path.resolve()))[:16]


def _is_environment(child: os.DirEntry[str], git_index: GitIndex | None) -> bool:
    """One that Git tracks does not count, since a commit in the sandbox would delete it."""
    if not child.is_dir(follow_symlinks=False):
        return False
    marker = Path(child, "pyvenv.cfg")
    return marker.is_file() and not (git_index and git_index.tracks(marker))


def _is_stray_git_pointer(child: os.DirEntry[str], root: Path) -> bool:
    """A worktree's or a submodule's `.git` file, unless it gives a relative path that stays under `root`."""
    if child.name != ".git" or not child.is_file(follow_symlinks=False):
        return False
    target = read_pointer(Path(child))
    return target.is_absolute() or not Path(os.path.normpath(Path(child).parent / target)).is_relative_to(
        root
    )


def _tracked_version(
    name: str, path: Path, git_index: GitIndex, omissions: Omissions
) -> Iterator[tuple[str, Source]]:
    if (content := git_index.read(path)) is None:
        omissions.credentials.add(name)
        return
    if content != path.read_bytes():
        omissions.local_changes.add(name)
    yield name, Substitute(path, content)


def _file(name: str, path: Path, omissions: Omissions) -> Source:
    if credentials.is_git_config(path.as_posix()):
        config = path.read_bytes()
        if (cleaned := credentials.without_git_logins(config)) != config:
            omissions.git_logins.add(name)
            return Substitute(path, cleaned)
    return path
