"""Immutable objects, named by the hour in which they were written and by their SHA-256."""

import errno
import hashlib
import logging
import math
import os
import random
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.home import expand_home

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = logging.getLogger(__name__)

HOUR_SECONDS = 3600

_IDENTITY = "identity"
_NAME = re.compile(r"(\d+)-[0-9a-f]{64}(\.\w+)?")
_MAX_FAILURES_IN_A_ROW = 20  # After that, the store itself is likely down.
_REREAD_SECONDS = (0.1, 0.4, 1.5)
_SERVER_FAULT = re.compile(r"<Code>(\w+)</Code>(?:\s*<Message>([^<]*))?")
_WRONG_REGION = re.compile(
    "configured region|PermanentRedirect|AuthorizationHeaderMalformed|LocationConstraint"
)
_NO_SUCH_OBJECT = ("NoSuchKey", "BlobNotFound")


class MissingObjectError(UnavailableError):
    """The store answers, but lacks something that the ledger or a manifest points to."""


class DamagedObjectError(UnavailableError):
    """The store answers, with content that does not match its digest."""


def sha256(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def hour_end(name: str) -> float:
    """When the hour in which one of our objects was written ended. For any other name, never."""
    match = _NAME.fullmatch(name)
    return (int(match[1]) + 1) * HOUR_SECONDS if match else math.inf


def written_before(name: str, moment: float) -> bool:
    """Whether this is one of our objects, from an hour that had ended by that moment."""
    return hour_end(name) <= moment


class FileStore:
    """Safe from many threads. Nothing is imported, made or contacted before the first use."""

    def __init__(self, url: str, ledger_id: str = "default", part: str = "workspaces") -> None:
        self._url = url
        # Two ledgers may share a store, and neither may collect what the other points to.
        self._prefix = f"{part}-{ledger_id}"
        self._folder: Path | None = None
        if url.startswith("file://"):
            self._folder = Path(unquote(urlsplit(url).path))
        elif "://" not in url:
            self._folder = expand_home(url).absolute()

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self._url)  # Without credentials.

    @property
    def is_remote(self) -> bool:
        return self._folder is None

    def identify(self) -> str:
        """An id that is the same in every process that uses this store, and differs between stores."""
        if not self._folder:
            self.put(_IDENTITY, b"")  # To find out whether this process has access.
            return sha256(str(self).rstrip("/").encode())[:16]
        # A path can mean another folder on each machine, so the id is random, and kept in the folder.
        path, draft = (self._folder / self._prefix / name for name in (_IDENTITY, os.urandom(8).hex()))
        try:
            if not path.exists():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _write_durably(draft, draft.name.encode())
                with suppress(FileExistsError):  # Another process was first.
                    path.hardlink_to(draft)
                draft.unlink()
                _sync_folder(path.parent)
            return sha256(path.read_bytes())[:16]
        except OSError as error:
            raise UnavailableError(f"Cannot use the file store at {self} ({error.strerror}).") from None

    def check_present(self) -> None:
        """Raises if the whole store is missing, and not just an object. `identify` must have run before."""
        if not self.has(_IDENTITY):
            raise UnavailableError(f"The file store at {self} is not there. Is its volume mounted?")

    def has(self, name: str) -> bool:
        with suppress(MissingObjectError), self._explaining_errors():
            return bool(self._client.head(f"{self._prefix}/{name}"))
        return False

    def add(self, data: bytes, digest: str | None = None) -> str:
        """Store content durably, and return its name.

        The hour is in the name so that a writer never reuses an object that is being deleted.
        It is written even if it is there: skipping would tell one tenant what another has stored.
        """
        name = f"{int(time.time() // HOUR_SECONDS)}-{digest or sha256(data)}"
        self.put(name, data)
        return name

    def put(self, name: str, data: bytes) -> None:
        with self._explaining_errors():
            client = self._client
            if self._folder:
                _write_durably(self._folder / self._prefix / name, data)
            else:
                client.put(f"{self._prefix}/{name}", data, use_multipart=False)

    def get(self, name: str) -> memoryview:
        with self._explaining_errors():
            return memoryview(self._client.get(f"{self._prefix}/{name}").bytes())

    def get_checked(self, name: str, is_whole: Callable[[memoryview], bool]) -> memoryview:
        """A bucket is read again if the check fails, since some show an object while it is rewritten."""
        pauses = list(_REREAD_SECONDS if self.is_remote else ())
        while True:
            with suppress(DamagedObjectError):
                if is_whole(data := self.get(name)):
                    return data
            if not pauses:
                raise self._damaged()
            time.sleep(pauses.pop(0))

    def names(self) -> Iterator[str]:
        with self._explaining_errors():
            for page in self._client.list(self._prefix, chunk_size=1000):
                yield from (item["path"].removeprefix(f"{self._prefix}/") for item in page)

    def delete(self, names: Collection[str]) -> set[str]:
        """Returns those that are gone. One that cannot be deleted is logged, and holds up no other."""
        with suppress(UnavailableError), self._explaining_errors():
            self._client.delete([f"{self._prefix}/{name}" for name in names])
            return set(names)
        deleted, failures = set(), 0
        for name in random.sample(list(names), len(names)):  # Or the same few could stop every pass.
            try:
                with suppress(MissingObjectError), self._explaining_errors():
                    self._client.delete(f"{self._prefix}/{name}")
                deleted.add(name)
                failures = 0
            except UnavailableError as error:
                log.warning("Cannot delete %s. %s", name, error)
                if (failures := failures + 1) == _MAX_FAILURES_IN_A_ROW:
                    raise
        return deleted

    def _damaged(self) -> DamagedObjectError:
        return DamagedObjectError(
            f"The file store at {self} holds damaged content. Restore it from a backup."
        )

    @cached_property
    def _client(self) -> "ObjectStore":
        from obstore.store import LocalStore, from_url

        if self._folder:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return LocalStore(self._folder)
        # The default would keep a caller waiting for three minutes on a store that is down.
        return from_url(self._url, retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)})

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> UnavailableError:
        remedy = "Set TOOLCELL_STORE to one folder or bucket that the clients and every worker can reach."
        fault = _SERVER_FAULT.search(str(error))
        if isinstance(error, FileNotFoundError) and (not fault or fault[1] in _NO_SUCH_OBJECT):
            return MissingObjectError(f"The workspace's files are not in the store at {self}. {remedy}")
        if "status code: 416" in str(error):  # A read was resumed, and the object had become shorter.
            return self._damaged()
        cause = re.split(r"\n|: <", str(error))[0].replace(self._url, str(self))
        if fault:
            cause = ": ".join(filter(None, [cause.rpartition("status code: ")[2], *fault.groups()]))
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Make room there, or delete workspaces, whose content is removed within a few hours."
        elif _WRONG_REGION.search(cause):
            remedy = (
                "Set AWS_REGION to the bucket's region. It is us-east-1 if unset: ~/.aws/config is not read."
            )
        return UnavailableError(f"Cannot use the file store at {self} ({cause}). {remedy}")


def _write_durably(path: Path, data: bytes) -> None:
    """obstore does not fsync local files, and the ledger must not point to files that a power cut loses."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync_folder(path.parent.parent)
    temporary = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
