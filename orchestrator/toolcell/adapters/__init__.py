"""A session as the sandbox of another framework. Each framework is an optional extra."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This adapter needs {module}, which is not installed. Install toolcell with its extra: "
            f'`pip install ".[{extra}]"` in its folder.',
            name=module,
        )
