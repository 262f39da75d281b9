"""A folder that is uploaded, changed by a stand-in for a tool, and downloaded again."""

import subprocess

from toolcell_runtime.store import FileStore, download, upload
from toolcell_runtime.store.manifest import load_manifest

GIT = 'git() { command git -c user.name=A -c user.email=a@example.com -c core.editor=true "$@"; }; '
REPOSITORY = "git init -qb main; echo one >a; echo one >b; git add .; git commit -qm one"
COMMIT = "echo theirs >a; git commit -qam theirs"
STATE = "git status --short --branch; git log -1 --format=%s"


def shell(folder, script):
    done = subprocess.run(["bash", "-ec", GIT + script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Project:
    """The user's folder, and a copy of it that stands for the sandbox."""

    def __init__(self, root):
        self.store = FileStore((root / "store").as_uri(), "ledger")
        self.mine, self.theirs, self.records = root / "my project", root / "sandbox", root / "records"
        self.mine.mkdir()

    def upload(self, script, files=None):
        shell(self.mine, script)
        self.digest = upload(self.store, files or {"": self.mine})
        download(self.store, load_manifest(self.store, self.digest), self.theirs)

    def download(self, script=":"):
        shell(self.theirs, script)
        latest = load_manifest(self.store, upload(self.store, {"": self.theirs}))
        latest = latest._replace(origin=load_manifest(self.store, self.digest).origin)
        return download(self.store, latest, self.mine, self.records)

    def files(self):
        paths = (path for path in self.mine.rglob("*") if path.is_file() and ".git" not in path.parts)
        return {str(path.relative_to(self.mine)): path.read_text().strip() for path in paths}
