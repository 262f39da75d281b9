"""A package index in a folder, with wheels and source archives that a test makes up."""

import io
import tarfile
import zipfile


class Index:
    def __init__(self, folder):
        self.folder = folder
        # uv takes a name from the first index that has it, so these never go to the public one.
        self.env = {"UV_INDEX": folder.as_uri()}

    def add_wheel(self, name, files, requires=(), tag="py3-none-any"):
        info = f"{name}-1.0.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        files = {
            **{path.replace("INFO", info): text for path, text in files.items()},
            f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(self._publish(name, f"{name}-1.0-{tag}.whl"), "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)

    def add_source(self, name, text, file="setup.py"):
        with tarfile.open(self._publish(name, f"{name}-1.0.tar.gz"), "w:gz") as archive:
            member = tarfile.TarInfo(f"{name}-1.0/{file}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))

    def _publish(self, name, file_name):
        page = self.folder / name / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        with page.open("a") as links:
            links.write(f'<a href="{file_name}">{file_name}</a>\n')
        return page.with_name(file_name)
