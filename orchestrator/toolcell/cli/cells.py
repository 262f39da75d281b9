"""Running cells in a session, and showing what they give."""

import itertools
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from toolcell.cli import console
from toolcell.client.blocking import Session
from toolcell_proto.calls import Image
from toolcell_proto.events import ToolOutput

_CUT = re.compile(r"\n\[(\d+) bytes cut here\]\n")  # What a session puts for the middle of a long stream.


class Cells:
    """Figures are saved in `folder`, or else in a new temporary one."""

    def __init__(self, session: Session, folder: Path | None, *, json: bool) -> None:
        self._session = session
        self._folder = folder
        self._json = json
        self.changed_files = False

    def run(self, code: str) -> int:
        """Returns the cell's exit code. A KeyboardInterrupt cancels the cell."""
        result = self._session.run_python(code, on_output=None if self._json else _show_output)
        self.changed_files |= bool(result.files)
        if self._json:
            console.show_json({"session_id": self._session.id, **console.result_record(result)})
        else:
            for stream, text in ("stdout", result.stdout), ("stderr", result.stderr):
                if cut := _CUT.search(text):
                    advice = "Write long output to a file, and get it with --out."
                    console.note(f"{stream} was cut: {int(cut[1]):,} bytes are left out. {advice}", "yellow")
            for image in result.images:
                console.note(f"Figure: {self._save(image)}")
            if result.error:
                console.note_error(result.error)
            console.note_notices(result)
        return int(result.output["exit_code"]) if result.ok else 1

    def _save(self, image: Image) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="toolcell-"))
        self._folder.mkdir(parents=True, exist_ok=True)
        # With the session's id, so that saving the workspace in the same folder replaces no figure.
        stem, suffix = f"figure-{self._session.id[:6]}", image.media_type.removeprefix("image/")
        numbers = itertools.count(1)
        while True:
            path = self._folder / f"{stem}-{next(numbers)}.{suffix}"
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(image.data)
                return path


def _show_output(piece: ToolOutput) -> None:
    if piece.stream == "stdout" and not sys.stdout.isatty():  # It is data, for a file or a program.
        console.progress.clear()
        sys.stdout.buffer.write(piece.text.encode())
        sys.stdout.buffer.flush()
        return
    # A progress bar redraws its line with a carriage return, which could hide what was printed before.
    console.write(re.sub(r"\r\n?", "\n", piece.text), piece.stream)
