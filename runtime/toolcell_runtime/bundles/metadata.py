"""The dependencies that a toolset's files declare in PEP 723 comment blocks."""

from collections.abc import Iterable, Mapping

from toolcell_proto.errors import LoadError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.limits import MB

_SEARCHED_BYTES = 1 * MB
_OPENING, _CLOSING = "# /// script", "# ///"


def read_blocks(files: Mapping[str, bytes], paths: Iterable[str]) -> tuple[set[str] | None, set[str]]:
    """The packages and the Python that these files need. The first is None if no block lists dependencies."""
    dependencies: set[str] | None = None
    pythons: set[str] = set()
    for path in paths:
        if _OPENING.encode() in files[path] and (block := _find_block(path, files[path])):
            packages, python = _parse_block(path, block)
            if packages is not None:
                dependencies = {*(dependencies or ()), *packages}
            pythons.update(python)
    return dependencies, pythons


def parse_packages(packages: Iterable[str], example: str) -> tuple[str, ...]:
    """The packages that a caller names, sorted and without repeats."""
    try:
        named = [packages] if isinstance(packages, str) else list(packages)
        check_fields("", [("packages", named)])
        return tuple(sorted(set(_normalise(named))))
    except (TypeError, ValueError) as error:
        raise UsageError(f'Name packages as pip would, such as "{example}".\n{error}') from None


def _normalise(packages: Iterable[str]) -> list[str]:
    """Each in its usual spelling, so that equal needs share an image. Raises ValueError."""
    from packaging.requirements import Requirement

    return [str(Requirement(text)) for text in packages]


def _find_block(path: str, source: bytes) -> str:
    lines = [line.rstrip() for line in source[:_SEARCHED_BYTES].decode("utf-8-sig", "replace").splitlines()]
    if _OPENING not in lines:
        return ""
    start = lines.index(_OPENING) + 1
    try:
        end = lines.index(_CLOSING, start)
    except ValueError:
        raise LoadError(
            f"In {path}, the `{_OPENING}` block is not closed. End it with `{_CLOSING}`."
        ) from None
    if any(line and not line.startswith("#") for line in lines[start:end]):
        raise LoadError(f"In {path}, each line between `{_OPENING}` and `{_CLOSING}` must start with `#`.")
    # Padded, so that an error gives the line's number in the file.
    return "\n" * start + "\n".join(line[1:] for line in lines[start:end])


def _parse_block(path: str, block: str) -> tuple[list[str] | None, list[str]]:
    # Imported late: most tool files have no block, and `toolcell call` must start quickly.
    import tomllib

    from packaging.specifiers import SpecifierSet

    try:
        table = tomllib.loads(block)
        packages, python = table.get("dependencies", []), table.get("requires-python", "")
        if not isinstance(packages, list) or not all(isinstance(text, str) for text in [*packages, python]):
            raise ValueError("dependencies must be a list of strings, and requires-python a string")
        return _normalise(packages) if "dependencies" in table else None, [
            str(part) for part in SpecifierSet(python)
        ]
    except (ValueError, RecursionError) as error:
        raise LoadError(
            f"In {path}, the `{_OPENING}` block is not valid. "
            f'It should read like `# dependencies = ["pandas>=2"]`.\n{error}'
        ) from None
