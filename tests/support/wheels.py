"""A package index in a folder, with wheels and source archives that a test makes up."""

import io
import tarfile
import zipfile


def pack(folder, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{folder}/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


class Index:
    def __init__(self, folder):
        self.folder = folder
        # uv takes a name from the first index that has it, so these never go to the public one.
        self.env = {"UV_INDEX": folder.as_uri()}

    def add_wheel(self, name, files, requires=(), tag="py3-none-any", version="1.0"):
        info = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {
            **{path.replace("INFO", info): text for path, text in files.items()},
            f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(self._publish(name, f"{name}-{version}-{tag}.whl"), "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)

    def add_source(self, name, text, file="setup.py", version="1.0", more_files=None, attributes=""):
        path = self._publish(name, f"{name}-{version}.tar.gz", attributes)
        path.write_bytes(pack(f"{name}-{version}", {file: text, **(more_files or {})}))

    def _publish(self, name, file_name, attributes=""):
        page = self.folder / name / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        with page.open("a") as links:
            links.write(f'<a href="{file_name}" {attributes}>{file_name}</a>\n')
        return page.with_name(file_name)
