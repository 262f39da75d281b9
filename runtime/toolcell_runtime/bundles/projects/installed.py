"""A project that the caller has installed from a wheel, and so has metadata in place of its own files."""

import json
import re
from pathlib import Path

from toolcell_runtime.bundles.projects.project import canonical, name_in
from toolcell_runtime.bundles.projects.tree import Tree

INSTALL_FOLDERS = ("site-packages", "dist-packages")


def as_project(site: Path, top: str) -> Tree:
    """The files of a project that says what the one which installed the folder or file `top` does."""
    from importlib.metadata import distributions

    installed = list(distributions(path=[str(site)]))
    record = re.compile(rf"(?m)^{re.escape(top)}[/,]")
    owner = next((each for each in installed if record.search(each.read_text("RECORD") or "")), None)
    if owner is None:
        return Tree(site, {})
    origins = {canonical(each.name): each.read_text("direct_url.json") for each in installed}
    needs = []
    for need in (each for each in owner.requires or () if not re.search(r";.*\bextra\b", each)):
        name = name_in(need)
        needs.append(f"{name} @ {json.loads(origin)['url']}" if (origin := origins.get(name)) else need)
    fields = {"name": owner.name, "version": owner.version, "dependencies": needs}
    text = "[project]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())
    return Tree(site, {"pyproject.toml": text.encode()})
