"""The same work, as a program for a peer and as a tool for toolcell."""

from dataclasses import dataclass
from textwrap import indent


@dataclass(frozen=True)
class Work:
    name: str
    imports: str
    body: str
    dependencies: tuple[str, ...] = ()

    def program(self, a: int, b: int) -> str:
        return f"{self.imports}\n{self._function}\nprint(add({a}, {b}))"

    def tool_file(self) -> str:
        metadata = f"# /// script\n# dependencies = {list(self.dependencies)!r}\n# ///"
        return f"{metadata}\n{self.imports}\nfrom toolcell import tool\n@tool\n{self._function}"

    @property
    def _function(self) -> str:
        return f"def add(a: int, b: int) -> int:\n{indent(self.body, '    ')}\n"


TRIVIAL = Work("trivial", "", "return a + b")
PYDANTIC = Work(
    "imports pydantic",
    "from pydantic import BaseModel\nclass Pair(BaseModel):\n    a: int\n    b: int",
    "pair = Pair(a=a, b=b)\nreturn pair.a + pair.b",
)
PANDAS = Work("imports pandas", "import pandas", "return int(pandas.Series([a, b]).sum())", ("pandas",))
