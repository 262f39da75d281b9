"""Brings a workspace to a folder. Where its files came from there, the user's later changes are kept.

A manifest's `origin` says what each folder held when it was uploaded. A download into such a folder leaves a
record on this machine, so that the next one does not take what it wrote for the user's changes.

A repository gets that care even with no origin here, since the folder may be a moved checkout or a clone.
"""

import json
import logging
from pathlib import Path

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.download_records import Record, read_record, write_record
from toolcell_runtime.store.folders import path_digest
from toolcell_runtime.store.git_history import has_diverged, read_head_logs
from toolcell_runtime.store.manifest import Manifest, load_manifest
from toolcell_runtime.store.objects import FileStore, sha256
from toolcell_runtime.store.paths import name_some
from toolcell_runtime.store.three_way import ThreeWayMerge, repositories
from toolcell_runtime.store.writing import BESIDE, set_aside, write_files

logger = logging.getLogger(__name__)


def download(store: FileStore, manifest: Manifest, folder: Path, records: Path | None = None) -> list[str]:
    """Returns the paths of the files and links that are now there. The records are kept in `records`."""
    place, origin = path_digest(folder), load_manifest(store, manifest.origin)
    entries = {key.partition("/")[2]: entry for key, entry in origin.entries.items() if key.startswith(place)}
    upload_key = json.dumps(entries.get("", entries))  # Adding files to a whole folder keeps its record.
    record_path = records and records / f"{place}-{sha256(upload_key.encode())}"
    earlier = record_path and read_record(record_path)
    if not (entries or earlier or repositories(manifest)):
        return write_files(store, manifest, folder)

    uploaded = Manifest(entries, origin.locations)
    logs = read_head_logs(store, manifest, uploaded) if entries else {}
    if earlier and has_diverged(logs, earlier.last_moves, folder):
        earlier = record_path = None  # What the other version wrote then counts as the user's work.
    last = earlier.written if earlier else uploaded
    try:
        merge = ThreeWayMerge(
            store, folder.resolve(), uploaded, last, _spare_environments(manifest, last, folder)
        )
        try:
            saved = merge.apply(records)
        except BaseException:
            if record_path and (written := merge.written_so_far()):
                write_record(record_path, Record(written, earlier.last_moves if earlier else {}))
                logger.warning("The download stopped partway. Run it again to finish it.")
            raise
    except OSError as error:
        raise UsageError(f"Cannot change {error.filename or folder}: {error.strerror}.") from None
    if record_path and merge.written.entries != last.entries:
        write_record(record_path, Record(merge.written, {path: log[-1] for path, log in logs.items() if log}))
    return saved


def _spare_environments(latest: Manifest, last: Manifest, folder: Path) -> Manifest:
    """The user's virtual environment was not uploaded, and would break if a sandbox's were mixed into it."""
    markers = (path for path in latest.entries.keys() - last.entries.keys() if path.endswith("/pyvenv.cfg"))
    if taken := {path.rpartition("/")[0] for path in markers if (folder / path).exists()}:
        message = "Kept your virtual environment %s. The workspace's is beside it as *%s."
        logger.warning(message, name_some(taken), BESIDE)
    return latest._replace(entries=set_aside(latest.entries, taken))
