import io
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_workers.engine.images.npm import check_npm_packages
from toolcell_workers.engine.images.output import add_output, read_output


def layer(entries, contents=b""):
    packed, sent = io.BytesIO(), io.BytesIO()
    sent.write(contents)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        add_output(archive, read_output(entries, sent), "npm")
    return tarfile.open(fileobj=io.BytesIO(packed.getvalue()))


def entry(path, kind="file", **fields):
    return {"path": path, "kind": kind, **fields}


def test_files_keep_their_contents_and_get_no_owner_or_mode_of_the_builds():
    files = [entry("a", "folder"), entry("a/é", size=2), entry("b", "program", size=3, mode=0o4777, uid=7)]
    archive = layer([*files, entry("c", "link", target="a/é")], b"12345")
    assert [(each.name, each.mode, each.uid, each.linkname) for each in archive.getmembers()[2:]] == [
        ("npm/a/é", 0o644, 0, ""),
        ("npm/b", 0o755, 0, ""),
        ("npm/c", 0o755, 0, "a/é"),
    ]
    assert [archive.extractfile(name).read() for name in ("npm/a/é", "npm/b")] == [b"12", b"345"]


@pytest.mark.parametrize(
    "entries",
    [
        *([entry(path)] for path in ("", "..", "../runner", "/etc/passwd", ".wh.x", "a\0", "x" * 256, "a/b")),
        [entry("a", "device")],
        [entry("a", size=1)],
        [entry("a", size=-1), entry("b", size=1)],
        [entry("a", "link", target="b"), entry("a")],
        [entry("a", "link", target="../runner"), entry("a/main.py")],
        {"not": "a list"},
    ],
)
def test_what_is_no_tree_of_files_is_refused(entries):
    with pytest.raises(LoadError, match="The build"):
        layer(entries)


@pytest.mark.parametrize("target", ["/usr/bin/python3", "../runner", "a/../../runner", ""])
def test_a_link_that_leads_out_is_left_out(target):
    assert layer([entry("x", "link", target=target)]).getnames() == ["npm"]


_targets = st.lists(st.sampled_from(["a", "b", "x", "y", "..", ".", ""]), max_size=5).map("/".join)


@given(st.dictionaries(st.sampled_from(["x", "y", "a/x", "a/y", "a/b/x", "a/b/y"]), _targets))
def test_no_chain_of_links_leads_out(links):
    links = [entry(path, "link", target=target) for path, target in links.items()]
    with tempfile.TemporaryDirectory() as folder:
        layer([entry("a", "folder"), entry("a/b", "folder"), *links]).extractall(
            folder, filter="fully_trusted"
        )
        root = Path(folder, "npm").resolve()
        assert all(Path(os.path.realpath(root / link["path"])).is_relative_to(root) for link in links)


@pytest.mark.parametrize(
    "text", ["a", "JSONStream@1", "@a/b.js", "@a/b@next", "a@>=1.2 <2 || ^3.0.0-rc.1", "a@*"]
)
def test_npm_packages_are_names_with_a_version_tag_or_range(text):
    assert check_npm_packages([text, text]) == (text,)


@pytest.mark.parametrize(
    "text",
    [
        *("https://example.com/a.tgz", "a@https://example.com/a", "git+ssh://example.com/a", "github:a/b"),
        *("a/b", "a@b/c", "./a", "/a", "a@.", "a@..", "a@~/b", "file:a", "a.tgz", "a@b.TAR.gz", "a@npm:b"),
        *("--global", "", "a@", "a\n"),
    ],
)
def test_npm_urls_git_paths_aliases_and_options_are_refused(text):
    with pytest.raises(LoadError, match="URLs, git, paths"):
        check_npm_packages([text])


@pytest.mark.parametrize(
    ("declared", "message"),
    [(["a"] * (MAX_DEPENDENCIES + 1), "limit"), (["a" * 301], "characters long"), (["a", "a@2"], "one name")],
)
def test_npm_lists_past_the_limits_are_refused(declared, message):
    with pytest.raises(LoadError, match=message):
        check_npm_packages(declared)
