"""Which of a project's files are bundled, and which of them are executed."""

import ast
import gzip
import io
import tarfile

import pytest

from tests.support.projects import TOOL, archive_of, write
from toolcell import LoadError
from toolcell_runtime.bundles import pack, pack_archive

ACME = '[project]\nname = "acme"\ndynamic = ["version"]\ndependencies = ["six"]'


def names(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {name for name in tar.getnames() if not name.startswith(".toolcell/")}


@pytest.mark.parametrize("statement", ["from acme.a.config import X", "from .config import X"])
@pytest.mark.parametrize("initialisers", [(), ("acme/__init__.py", "acme/a/__init__.py")])
@pytest.mark.parametrize("given", ["acme", "acme/a", "acme/a/tools.py"])
def test_a_part_of_a_package_brings_the_package(tmp_path, statement, initialisers, given):
    files = {"acme/a/tools.py": f"{statement}\n{TOOL}", "acme/a/config.py": "", "acme/a/b.csv": ""}
    files |= dict.fromkeys(initialisers, "")
    write(tmp_path / "src", files | {"other.py": ""})

    source, archive = pack(tmp_path / "src" / given)

    assert len(names(archive)) == len(files) or (given, initialisers) == ("acme", ())
    assert source.modules[0].removesuffix("tools.py") + "config.py" in names(archive)


def test_a_script_that_is_only_kept_in_a_package_stays_a_script(tmp_path):
    tools = f"import helper\nfrom github import Github\n{TOOL}"
    write(tmp_path / "github", {"__init__.py": "", "tools.py": tools, "helper.py": "", "large.csv": ""})
    assert names(pack(tmp_path / "github/tools.py")[1]) == {"tools.py", "helper.py"}


def test_samples_and_build_output_add_no_tool(tmp_path):
    copies = ["build/lib/acme/tools.py", "docs/a.py", "examples/a.py", "tests/a.py", "node_modules/a.py"]
    files = dict.fromkeys(["src/acme/tools.py", *copies], TOOL) | {"dist/acme-1.tar.gz": "", "setup.py": ""}
    folder = write(tmp_path / "acme-1.0", files)

    for source, archive in (pack(folder), pack_archive("a.tgz", archive_of(folder))):
        assert source.modules == ("src/acme/tools.py",)
        assert not any(name.startswith(("build", "dist")) for name in names(archive))


def test_an_uploaded_package_keeps_its_name(tmp_path):
    folder = write(tmp_path / "acme", {"tools.py": f"from acme.config import X\n{TOOL}", "config.py": ""})
    assert pack_archive("a.tgz", archive_of(folder))[0].modules == ("acme/tools.py",)


def test_a_member_of_a_workspace_brings_the_members_that_it_imports(tmp_path):
    files = {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]',
        "packages/app/pyproject.toml": '[project]\nname = "app"\ndependencies = ["acme"]',
        "packages/app/tools.py": f"import acme\n{TOOL}",
        "packages/acme/pyproject.toml": ACME,
        "packages/acme/src/acme/__init__.py": "import six",
    }
    write(tmp_path, files)
    for given in (".", "packages/app", "packages/app/tools.py"):
        source, archive = pack(tmp_path / given)
        assert (source.dependencies, source.own_packages) == (("six",), ("acme", "app"))
        assert any(name.endswith("acme/__init__.py") for name in names(archive))


def test_an_installed_package_has_the_dependencies_of_its_metadata(tmp_path):
    metadata = "Name: acme\nVersion: 1\nRequires-Dist: six\nRequires-Dist: pytest; extra == 'dev'\n"
    files = {"acme/tools.py": f"import six\nfrom . import config\n{TOOL}", "acme/config.py": ""}
    info = {"acme-1.dist-info/METADATA": metadata, "acme-1.dist-info/RECORD": "acme/tools.py,,"}
    site = write(tmp_path / "site-packages", {**files, **info, "six.py": ""})

    source, archive = pack(site / "acme/tools.py")
    assert (source.dependencies, names(archive)) == (("six",), {*files})

    write(
        site / "six-1.dist-info", {"METADATA": "Name: six", "direct_url.json": '{"url": "ssh://a.example/b"}'}
    )
    with pytest.raises(LoadError, match=r"takes six from ssh://a\.example/b"):
        pack(site / "acme/tools.py")


def test_a_project_file_in_a_folder_that_anyone_can_write_is_ignored(tmp_path):
    write(tmp_path, {"requirements.txt": "planted", "mine/tools.py": f"import six\n{TOOL}"})
    assert pack(tmp_path / "mine")[0].dependencies == ("planted",)
    tmp_path.chmod(0o1777)
    assert pack(tmp_path / "mine")[0].dependencies == ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_login_for_a_package_index_is_bundled(tmp_path, encoding):
    url = "https://me:hunter2@corp.example/simple"
    files = {
        "requirements.txt": f"-i {url}\n-r requirements/base.txt".encode(encoding),
        "requirements/base.txt": f"--extra-index-url {url}\nsix",
        "pyproject.toml": f'[[tool.uv.index]]\nurl = "{url}"',
        **dict.fromkeys(["deploy/pip.conf", "Pipfile.lock", "dev-requirements.in"], url),
        "tools.py": f"import six\n{TOOL}",
    }
    folder = write(tmp_path / "acme", files)

    for source, archive in (pack(folder), pack_archive("a.tgz", archive_of(folder))):
        assert (source.dependencies, list(source.indexes)) == (("six",), ["https://corp.example/simple"])
        assert b"hunter2" not in gzip.decompress(archive).replace(b"\0", b"")


def test_a_link_cannot_lead_out_of_the_package_that_a_file_brings(tmp_path):
    write(tmp_path, {"acme/tools.py": f"from . import a\n{TOOL}", "acme/a.py": "", "private/tax.csv": ""})
    (tmp_path / "acme/data").symlink_to(tmp_path / "private")
    with pytest.raises(LoadError, match="outside the toolset"):
        pack(tmp_path / "acme/tools.py")


def test_the_home_folder_is_neither_a_package_nor_the_project_of_its_folders(tmp_path, monkeypatch):
    files = {"requirements.txt": "stray", "diary.txt": "", "a/tools.py": f"import six\n{TOOL}"}
    home = write(tmp_path / "disk/me", files | {"tools.py": f"from . import a\n{TOOL}"})
    (tmp_path / "home").symlink_to(home)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    assert "me/diary.txt" not in names(pack(home / "tools.py")[1])
    assert pack(home / "a/tools.py")[0].dependencies == ()


@pytest.mark.parametrize(
    "tools",
    [
        "from mcp.tools import Tool",
        '# /// script\n# dependencies = ["mcp[cli]>=1"]\n# ///\nfrom mcp.server import Server',
    ],
)
def test_a_folder_that_is_named_after_a_library_does_not_replace_it(tmp_path, tools):
    files = {"requirements.txt": "mcp", "mcp/tools.py": f"{tools}\n{TOOL}", "mcp/server.py": ""}
    source, archive = pack(write(tmp_path, files) / "mcp/tools.py")
    assert (names(archive), len(source.dependencies)) == ({"tools.py"}, 1)


def test_a_repository_that_is_named_after_its_package_is_not_that_package(tmp_path):
    files = dict.fromkeys(["setup.py", "config.py", "dump.sql", "acme/__init__.py", "acme/config.py"], "")
    write(tmp_path / "acme", files | {"scripts/tools.py": f"from acme.config import X\n{TOOL}"})
    _, archive = pack(tmp_path / "acme/scripts/tools.py")
    assert names(archive) == {"tools.py", "acme/__init__.py", "acme/config.py"}


@pytest.mark.parametrize("given", ["apps/api", "apps/api/tools.py"])
def test_a_path_dependency_may_be_anywhere_in_the_repository(tmp_path, given):
    sources = '[tool.uv.sources]\nacme = { path = "../../libs/acme" }'
    files = {
        "apps/api/pyproject.toml": f'[project]\nname = "api"\ndependencies = ["acme"]\n{sources}',
        "apps/api/tools.py": f"import acme\n{TOOL}",
        "libs/acme/pyproject.toml": ACME,
        "libs/acme/src/acme/__init__.py": "import six",
        "libs/acme/notes.txt": "",
    }
    write(tmp_path, files)
    with pytest.raises(LoadError, match=r"takes acme from \.\./\.\./libs/acme"):
        pack(tmp_path / given)

    (tmp_path / ".git").mkdir()
    source, archive = pack(tmp_path / given)
    assert (source.dependencies, source.own_packages) == (("six",), ("acme", "api"))
    assert names(archive) - {"pyproject.toml"} == {"tools.py", "acme/__init__.py"}


def test_an_uploaded_repository_has_the_dependencies_of_the_project_that_holds_its_tools(tmp_path):
    files = {
        "apps/api/pyproject.toml": '[project]\nname = "api"\ndependencies = ["acme @ ../../libs/acme"]',
        "apps/api/uv.lock": '[[package]]\nname = "six"\nversion = "1.15.0"',
        "apps/api/src/api/tools.py": f"import acme\n{TOOL}",
        "libs/acme/pyproject.toml": ACME,
        "libs/acme/src/acme/__init__.py": "import six",
    }
    source, _ = pack_archive("a.tgz", archive_of(write(tmp_path, files)))
    assert (source.dependencies, source.constraints) == (("six",), ("six==1.15.0",))


def test_a_file_is_parsed_once_for_its_imports_and_not_kept(tmp_path, monkeypatch):
    files = {"pyproject.toml": ACME, "tools.py": f"import acme\n{TOOL}", "acme/__init__.py": "import six"}
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast,
        "parse",
        lambda source, *rest, **options: parsed.append(source) or parse(source, *rest, **options),
    )
    for _ in range(2):
        pack(write(tmp_path, files) / "tools.py")
    assert parsed.count(b"import six") == 2
