"""A project's own files say what to install, and what cannot be honoured is refused with its place."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support.projects import TOOL, archive_of, write
from toolcell import LoadError
from toolcell_runtime.bundles import pack, pack_archive, pack_files
from toolcell_runtime.bundles.projects.dependencies import RUNNER_VERSIONS
from toolcell_runtime.bundles.projects.poetry import to_specifiers
from toolcell_workers.engine.images.restrictions import Restrictions
from toolcell_workers.engine.images.wheels import RUNNER_DEPENDENCY

ACME = '[project]\nname = "Acme"\nversion = "1.2"\n'
LIB = {"libs/lib/pyproject.toml": '[project]\nname = "lib"\ndependencies = ["idna"]', "libs/lib/lib.py": ""}
seeded = settings(derandomize=True, deadline=None, max_examples=150)


def read(files, tools=f"import six\n{TOOL}"):
    files = {"tools.py": tools, **files}
    return pack_files(
        "t", {name: text if type(text) is bytes else text.encode() for name, text in files.items()}
    )[0]


def same(found, expected):
    return set(map(Requirement, found)) == set(map(Requirement, expected))


@pytest.mark.parametrize(
    ("pyproject", "others", "expected"),
    [
        (
            ACME + 'dependencies = ["Six >= 1", "toolcell"]\n[dependency-groups]\ndev = ["pytest"]',
            {},
            ["six>=1"],
        ),
        (
            ACME + 'dependencies = ["acme[all]"]\n[project.optional-dependencies]\n'
            """all = ["acme[db]; os_name == 'posix'"]\ndb = ["six", "acme[all]"]\ndev = ["pytest"]""",
            {},
            ["six; os_name == 'posix'"],
        ),
        (
            ACME
            + 'dynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies = {file = ["r/a.in"]}',
            {"r/a.in": "six"},
            ["six"],
        ),
        (
            '[tool.poetry.dependencies]\npython = "^3.9"\nsix = "^1.16"\nidna = {optional = true}\n'
            'httpx = {version = "~0.27", extras = ["http2"], python = "<3.12"}',
            {},
            ["six>=1.16,<2", "httpx[http2]>=0.27,<0.28; python_version < '3.12'"],
        ),
        (ACME + 'dependencies = ["lib"]\n[tool.uv.sources]\nlib = { path = "libs/lib" }', LIB, ["idna"]),
        (ACME + 'dependencies = ["lib @ {root:uri}/libs/lib"]', LIB, ["idna"]),
        ('[tool.poetry.dependencies]\nlib = {path = "libs/lib", develop = true}', LIB, ["idna"]),
        (
            ACME + 'dependencies = ["lib"]\n[tool.uv.workspace]\nmembers = ["libs/*"]\n'
            "[tool.uv.sources]\nlib = { workspace = true }",
            LIB,
            ["idna"],
        ),
        ("[tool.ruff]", {"requirements.txt": "six\n./libs/lib", **LIB}, ["six", "idna"]),
        (ACME + 'dependencies = ["six"]', {"requirements.txt": "pytest\ngit+https://a.example/b"}, ["six"]),
        (
            ACME + 'dependencies = ["six"]\n[project.optional-dependencies]\ndb = ["idna"]',
            {"requirements.txt": "-e .[db]"},
            ["six", "idna"],
        ),
        (ACME, {"requirements.txt": "-e git+ssh://git@a.example/a.git@1f#egg=acme\nacme==1.2\nsix"}, ["six"]),
        ("", {"requirements.txt": "shop==1\nsix", "src/shop/__init__.py": ""}, ["six"]),
        ("", {"requirements.txt": "pywin32==306\npkg_resources==0.0.0\nsix==1.16"}, ["six==1.16"]),
        (
            "",
            {"requirements.txt": "pydantic[email]==2.5.3\npydantic_core==2.14.6\njsonschema==4.25.0"},
            ["pydantic[email]", "pydantic-core", "jsonschema==4.25.0"],
        ),
    ],
)
def test_a_projects_dependencies_are_found_on_disk_and_in_an_upload(tmp_path, pyproject, others, expected):
    folder = write(tmp_path / "a", {"pyproject.toml": pyproject, "tools.py": f"import six\n{TOOL}", **others})
    for source, _ in (pack(folder), pack(folder / "tools.py"), pack_archive("a.tgz", archive_of(folder))):
        assert same(source.dependencies, expected)


@pytest.mark.parametrize(
    ("file", "text", "told"),
    [
        (
            "requirements.txt",
            "six\nlib @ git+https://me:pw@a.example/b",
            r"line 2 takes lib from git\+https://a\.",
        ),
        ("requirements.txt", "-e ../lib", r"line 1 takes a package from \.\./lib.*Copy its source"),
        ("requirements.txt", "wheels/a-1-py3-none-any.whl", "line 1 takes a package"),
        ("requirements.txt", "\n-r ../base.txt", "line 2 includes ../base.txt"),
        ("requirements.txt", "-f wheels\nsix", "line 1 looks for packages outside an index"),
        ("requirements.txt", "six=1.16", "line 1 has 'six=1.16', which is not a requirement"),
        ("requirements.txt", "six\npydantic==1.10.13", r"line 2 asks for pydantic==1.10.13.*pydantic\.v1"),
        ("pyproject.toml", "[project", "is not valid TOML"),
        ("pyproject.toml", ACME + 'dependencies = "six"', "line 4 must give a list"),
        (
            "pyproject.toml",
            ACME + 'dependencies = ["lib"]\n[tool.uv.sources]\nlib = { git = "https://a.example/b" }',
            "line 6 takes lib from https://a.example/b",
        ),
        (
            "pyproject.toml",
            ACME + 'dependencies = ["lib"]\n[tool.uv.sources]\nlib = { workspace = true }',
            "line 6 takes lib from a workspace",
        ),
        (
            "pyproject.toml",
            ACME + 'dependencies = ["lib"]\n[tool.poetry.dependencies]\nlib = { path = "../lib" }',
            "takes lib from ../lib",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_place(file, text, told):
    with pytest.raises(LoadError, match=f"{file}.*{told}"):
        read({file: text})


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "--extra-index-url https://me:pw@corp.example/simple\nsix"},
        {
            "requirements.txt": "-ihttps://corp.example/simple",
            "pyproject.toml": ACME + 'dependencies = ["six"]',
        },
        {"requirements.txt": "six", "uv.toml": '[[index]]\nurl = "https://corp.example/simple"'},
        {
            "pyproject.toml": ACME + 'dependencies = ["six"]\n[tool.uv.sources]\nsix = { index = "corp" }\n'
            '[[tool.uv.index]]\nname = "corp"\nurl = "https://corp.example/simple"\nexplicit = true'
        },
        {
            "pyproject.toml": '[tool.poetry.dependencies]\nsix = {version = "*", source = "corp"}\n'
            '[[tool.poetry.source]]\nname = "corp"\nurl = "https://corp.example/simple"\n'
            'priority = "explicit"'
        },
    ],
)
def test_a_private_index_that_the_worker_does_not_use_is_refused_without_its_login(files):
    source = read(files)
    assert list(source.indexes) == ["https://corp.example/simple"]
    with pytest.raises(LoadError, match=r"takes packages from https://corp\.example/simple.*UV_INDEX"):
        Restrictions.of(source)


UV_LOCK = """
[[package]]
name = "acme"
source = { editable = "." }
[[package]]
name = "six"
version = "1.16.0"
source = { registry = "https://corp.example/simple" }
dependencies = [{ name = "idna" }]
[[package]]
name = "idna"
version = "3.6"
resolution-markers = ["python_full_version < '3.12'"]
[[package]]
name = "idna"
version = "3.7"
resolution-markers = ["python_full_version >= '3.12'"]
[[package]]
name = "pytest"
version = "8.0"
source = { git = "https://a.example/b" }
"""
POETRY_LOCK = """
[[package]]
name = "six"
version = "1.16.0"
source = { type = "legacy", url = "https://corp.example/simple" }
dependencies = { IDNA = "*" }
[[package]]
name = "idna"
version = "3.6"
markers = "python_full_version < '3.12'"
[[package]]
name = "idna"
version = "3.7"
markers = { main = "python_full_version >= '3.12'" }
"""


@pytest.mark.parametrize("lock", [{"uv.lock": UV_LOCK}, {"poetry.lock": POETRY_LOCK}])
def test_a_lock_file_pins_what_the_dependencies_need_and_must_agree_with_them(lock):
    source = read({"pyproject.toml": ACME + 'dependencies = ["six"]', **lock})

    forked = ["idna==3.6; python_full_version < '3.12'", "idna==3.7; python_full_version >= '3.12'"]
    assert same(source.constraints, ["six==1.16.0", *forked])
    assert (list(source.indexes), source.own_packages) == (["https://corp.example/simple"], ("acme",))
    with pytest.raises(LoadError, match=r"line 4 asks for six>=1.17, but \w+.lock has six==1.16.0"):
        read({"pyproject.toml": ACME + 'dependencies = ["six>=1.17"]', **lock})


def test_included_files_add_requirements_and_constraints_and_may_include_each_other():
    files = {"requirements.txt": "-r r/a.txt", "r/a.txt": "six\n-c b.txt\n-r ../requirements.txt"}
    source = read(files | {"r/b.txt": "idna==3.6\nlib @ https://a.example/lib.zip"})
    assert (source.dependencies, source.constraints) == (("six",), ("idna==3.6", "lib<0"))


@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        (f'# /// script\n# dependencies = ["six"]\n# ///\nimport six\n{TOOL}', ("six",)),
        (f"import json, pydantic\n{TOOL}", ()),
        (f"import subprocess\ntry:\n    import six\nexcept ImportError:\n    pass\n{TOOL}", ()),
    ],
)
def test_project_files_that_the_tools_do_not_need_are_no_obstacle(tools, expected):
    for files in ({"requirements.txt": "-e ../other\npydantic<2"}, {"pyproject.toml": "[broken"}):
        assert read(files, tools).dependencies == expected


@pytest.mark.parametrize(
    ("code", "is_installed"),
    [
        ("import subprocess\nsubprocess.run(['uname'])", False),
        ("import zoneinfo, importlib.resources, typing_extensions", False),
        ("if TYPE_CHECKING:\n    import torch", False),
        ("import subprocess\nsubprocess.run(['yt-dlp'])", True),
        ("import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])", True),
        ("from importlib import import_module\nimport_module(NAME)", True),
        ("try:\n    import yaml\nexcept ImportError:\n    pass", True),
        ("from pydantic import EmailStr", True),
    ],
)
def test_a_project_is_installed_only_for_tools_that_may_use_its_packages(code, is_installed):
    project = ACME + 'requires-python = ">=3.99"\ndependencies = ["torch", "yt_dlp"]'
    project += '\n[[tool.uv.index]]\nurl = "https://corp.example/simple"'
    source = read({"pyproject.toml": project}, f"{code}\n{TOOL}")
    assert {*map(bool, [source.dependencies, source.indexes, source.requires_python])} == {is_installed}


def test_an_image_may_have_the_packages_that_cannot_be_installed():
    files = {"tools.py": f"import lib\n{TOOL}".encode(), "requirements.txt": b"git+https://a.example/lib"}
    assert pack_files("t", files, image="acme/tools")[0].dependencies == ()


def test_the_user_is_told_of_a_pin_that_is_lifted(caplog):
    read({"requirements.txt": "pydantic==2.5.3\npydantic_core==2.14.6\njsonschema==4.25.0"})
    (message,) = caplog.messages
    assert message.startswith(
        "requirements.txt, line 1 asks for pydantic==2.5.3, but the tools get pydantic>="
    )


def test_an_index_in_the_projects_pip_conf_is_not_swapped_for_another():
    settings = "[global]\nindex-url = https://a.example\nextra-index-url =\n  https://b.example\n# https://c"
    source = read({"requirements.txt": "six", "pip.conf": settings})
    assert source.indexes == {"https://a.example": "pip.conf", "https://b.example": "pip.conf"}


def test_uvs_constraints_hold_without_a_lock():
    project = ACME + 'dependencies = ["six"]\n[tool.uv]\nconstraint-dependencies = ["idna<3"]'
    assert read({"pyproject.toml": project}).constraints == ("idna<3",)


def test_the_projects_python_is_required():
    assert read({"pyproject.toml": ACME + 'requires-python = ">=3.12"'}).requires_python == ">=3.12"


def test_the_runners_versions_are_those_that_images_get():
    assert " ".join(map("".join, RUNNER_VERSIONS.items())) == RUNNER_DEPENDENCY


@seeded
@given(
    st.lists(st.sampled_from(["six", "a-b[c]>=1,<2", "idna==3.6 ; python_version >= '3.8'"]), min_size=1),
    st.sampled_from(
        ["", "  # why", " \\\n    --hash=sha256:0a \\\n    --hash=sha256:1b\n    # via x", " \n"]
    ),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_requirements_file_means_the_same_however_it_is_written(lines, ending, newline, encoding):
    text = "# café\n--prefer-binary\n" + "\n".join(line + ending for line in lines)
    assert same(read({"requirements.txt": text.replace("\n", newline).encode(encoding)}).dependencies, lines)


WORDS = (
    "six acme -r -e -c -i . .. / \\ @ ; # [ ] == 1 * : file: git+ --hash= #egg= requirements.txt é \0 \n \n"
)
FIELDS = "six path version python markers marker extras name url file source index from"
VALUES = st.recursive(
    st.sampled_from(['"six"', '"."', '"^1 || x"', '"*"', '"/["', '"a; b"', '"~1.*"', '""', "1", "true"]),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(
            st.sampled_from(FIELDS.split()),
            inner,
            max_size=3,
        ).map(lambda table: "{" + ", ".join(f"{key} = {value}" for key, value in table.items()) + "}")
    ),
    max_leaves=5,
)
KEYS = """project.name project.version project.requires-python project.optional-dependencies
project.entry-points tool.poetry.dependencies tool.poetry.dependencies.six tool.poetry.source
tool.poetry.packages tool.uv.sources.six
tool.uv.index tool.uv.workspace.members tool.setuptools.dynamic.dependencies.file tool.hatch.version.path
tool.setuptools.dynamic.version.file tool.hatch.build.packages package"""


@seeded
@given(
    st.lists(st.sampled_from([*WORDS.split(" "), " "]), max_size=12), st.sampled_from(KEYS.split()), VALUES
)
def test_any_files_are_read_or_refused_and_give_only_plain_requirements(words, key, value):
    toml = f'project.dependencies = ["six"]\n{key} = {value}'
    for files in ({"requirements.txt": "".join(words)}, {"pyproject.toml": toml, "uv.lock": toml}):
        with suppress(LoadError):
            assert not any(Requirement(each).url for each in read(files).dependencies)


@seeded
@given(*[st.tuples(*[st.integers(0, 2)] * 3)] * 2)
def test_poetrys_caret_and_tilde_allow_the_releases_that_are_compatible(low, release):
    def allows(operator):
        specifiers = SpecifierSet(to_specifiers(operator + ".".join(map(str, low)), ""))
        return ".".join(map(str, release)) in specifiers

    fixed = 1 if low[0] else 2 if low[1] else 3
    assert allows("^") == (release >= low and release[:fixed] == low[:fixed])
    assert allows("~") == (release >= low and release[:2] == low[:2])
