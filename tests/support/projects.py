"""Python projects for tests to load."""

import io
import tarfile

TOOL = "from toolcell import tool\n\n@tool\ndef one() -> int:\n    return 1\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def archive_of(folder):
    """As `tar czf` makes it, with the folder at its top."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.add(folder, folder.name)
    return buffer.getvalue()
