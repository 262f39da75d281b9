import json
import os
from itertools import pairwise
from unittest.mock import Mock, patch

from hypothesis import given
from hypothesis import strategies as st

from toolcell_proto.calls import CallResult, FileChange, Image
from toolcell_workers.sandbox.prints import Prints
from toolcell_workers.secrets import Secrets


def secrets_of(*values):
    with patch.dict(os.environ, {f"TOOLCELL_SECRET_S{index}": value for index, value in enumerate(values)}):
        return Secrets([f"S{index}" for index in range(len(values))])


# Few letters, so that secrets overlap themselves and each other.
@given(
    st.lists(st.text("xyé", min_size=1, max_size=5), min_size=1, max_size=3),
    st.text("xyé", max_size=30),
    st.sets(st.integers(0, 60)),
)
def test_prints_are_redacted_alike_however_they_are_chunked(values, text, cuts):
    secrets, data = secrets_of(*values), text.encode()
    prints, edges = Prints("stdout", secrets, Mock()), [0, *sorted(cuts), len(data)]
    for start, end in pairwise(edges):
        prints.add(data[start:end])

    printed = prints.finish()

    assert printed == secrets.redact(text)
    assert not any(value in printed for value in values)


def test_a_secret_is_found_as_a_traceback_or_json_would_spell_it():
    secret = 'first line\n"é" \\ second'

    assert secrets_of(secret).redact(f"{secret!r} {json.dumps(secret)}") == "'[redacted]' \"[redacted]\""


def test_a_secret_is_found_in_numbers_images_and_file_names_but_counts_are_left_alone():
    def result(number, text):
        files = [FileChange(path=text, change="added", size=4711)]
        return CallResult(output=[number, 1], images=[Image(data=text.encode())], files=files)

    assert secrets_of("4711").redact(result(4711, "a4711")) == result("[redacted]", "a[redacted]")
