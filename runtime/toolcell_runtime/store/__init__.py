"""Where workspace files live: a folder or an object store that every role can reach.

A file is cut into chunks, which are kept in immutable objects. A manifest lists one version of a
workspace, and the ledger points to the current one. So a write lands in one step or not at all.

A manifest's digest is all that it takes to read a workspace. It is therefore only ever taken from
the ledger, never from a caller or a sandbox.
"""

from toolcell_runtime.store.downloads import download
from toolcell_runtime.store.garbage import collect_garbage
from toolcell_runtime.store.manifest import merge
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.uploads import Files, upload
from toolcell_runtime.store.usage import bytes_held

__all__ = ["FileStore", "Files", "bytes_held", "collect_garbage", "download", "merge", "upload"]
