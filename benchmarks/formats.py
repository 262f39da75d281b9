"""Parsing time against length, whole and streamed. Ten times the text should take ten times as long."""

import argparse
import time

from benchmarks.report import ms, print_table
from tests.support.formats import LONG_REPLIES, NOTE, long_reply, pieces, stream

CHUNK_LENGTH = 64
USUAL = ("prose", "a long JSON string", "many calls", "unclosed values", "beginnings of markers")


def cpu_seconds(kind: str, length: int, chunk_length: int) -> float:
    chunks = pieces(long_reply(kind, length), chunk_length)
    start = time.process_time()
    stream(chunks, [NOTE])
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=10)
    parser.add_argument("--all", action="store_true", help="every kind of reply, which takes minutes")
    options = parser.parse_args()
    length = int(options.megabytes * 1_000_000)
    cpu_seconds("prose", 100, 100)  # Compiles the patterns.
    rows = []
    for kind in LONG_REPLIES if options.all else USUAL:
        rows.append([kind])
        for chunk_length in (length, CHUNK_LENGTH):
            tenth, whole = (cpu_seconds(kind, size, chunk_length) for size in (length // 10, length))
            rows[-1] += [ms(whole), f"{whole / tenth:.1f}x"]
    size, ratio = f"{options.megabytes:g} MB", "Against a tenth of it"
    print_table(["Reply", f"{size}, whole", ratio, f"In chunks of {CHUNK_LENGTH}", ratio], rows)


if __name__ == "__main__":
    main()
