"""Tells from a file's text which differences from the sandbox are harmless.

Values alone cannot tell: a cache that filled up by itself looks like a table that the program filled on
purpose, and today's date looks like a constant. A value that is the same on both sides is never refused.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

_GUARD = re.compile(r"(.* and )?(__name__ == '__main__'|'__main__' == __name__)( and .*)?")
_EMPTY = {"None", "0", "[]", "{}"}  # What a cache or a counter starts from.
_ADDERS = {"add", "append", "appendleft", "extend", "insert", "setdefault", "update"}
_CLOCK_OR_MACHINE = re.compile(
    r"\b(time|monotonic|now|utcnow|today|strftime|localtime|gmtime|getpid|gethostname|getuser|cpu_count)\("
    r"|\b(random\.|platform\b|sys\.version|sys\.executable|__name__)"
)
_HOST_INPUT = re.compile(r"getenv|environ|argv|parse_\w*args")


class Hints:
    """Variables and attributes are known by their bare names. No sandbox imports a file that `is_script`."""

    def __init__(self, source: bytes, *, is_script: bool = False) -> None:
        tree = ast.parse(source)
        self.syntax = ast.dump(tree)
        """The same for two texts that differ only in comments and layout."""
        self.guarded_lines: set[int] = set()
        self.renewed: dict[str, set[str]] = defaultdict(set)
        """What each process makes for itself: caches, lazy connections, counters, times, machine facts.

        By the function that makes it, or "" for the import.
        """
        self.rebound: set[str] = set()
        """The file's globals that it may set in any other way after its import."""
        self.modified: set[str] = set()
        """Likewise the attributes, containers and closures' variables, which may be another file's."""
        sets = [r"set\(", r"\{"] + [
            rf"\b{_name_of(target)}\b"
            for statement in tree.body
            for _, target, value in _writes(statement)
            if re.match(r"(frozenset\(.|set\(.|\{)('[^']*'|\d+), ", ast.unparse(value))
        ]
        self._in_set_order = re.compile(
            rf"(\b(list|tuple|join)\((map\(\S+ )?|\bfor \w+ in )({'|'.join(sets)})"
        )
        for statement in tree.body:
            if isinstance(statement, ast.If) and _GUARD.fullmatch(ast.unparse(statement.test)):
                self.guarded_lines.update(range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1))
            self._scan([statement], is_later=is_script or statement.lineno in self.guarded_lines)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._scan(node.body, is_later=not node.name.endswith("init__"), function=node.name)
            elif isinstance(node, ast.keyword) and self._in_set_order.search(ast.unparse(node)):
                self.renewed[""].add(f"@{node.arg}")

    def _scan(self, body: Sequence[ast.AST], *, is_later: bool, function: str = "") -> None:
        nodes = list(_walk(body))
        shared = {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
        enclosing = {name for each in nodes if isinstance(each, ast.Nonlocal) for name in each.names}
        tested = {_name_of(each) for node in nodes if function and (each := _tested_by(node))}
        returns = any(isinstance(each, ast.Return) and each.value for each in nodes)
        for how, target, value in (write for node in nodes for write in _writes(node)):
            name, text = _name_of(target), ast.unparse(value)
            words, is_variable = set(re.findall(r"\w+", text)), how != "item" and isinstance(target, ast.Name)
            if (is_variable and function and name not in shared | enclosing) or (
                how == "=" and text in _EMPTY
            ):
                continue
            is_counter = function and (how, text) == ("+=", "1")
            is_filled_on_demand = name in tested and (
                how == "=" or (how == "item" and returns and name not in words)
            )
            is_derived = not (function or is_later) and words & self.renewed[""]
            varies = is_derived or _CLOCK_OR_MACHINE.search(text) or self._in_set_order.search(text)
            is_local_fact = how == "=" and (function or not is_later) and varies
            if is_counter or is_filled_on_demand or (is_local_fact and not _HOST_INPUT.search(text)):
                self.renewed[function if is_later else ""].add(name)
            elif is_later:
                (self.rebound if is_variable and name not in enclosing else self.modified).add(name)


read_hints = lru_cache(maxsize=256)(Hints)


def _writes(node: ast.AST) -> Iterator[tuple[str, ast.expr, ast.expr]]:
    """How the node writes, to what, and which value."""
    match node:
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for each in getattr(target, "elts", [target]):
                    yield "item" if isinstance(each, ast.Subscript) else "=", each, value
        case ast.AugAssign(target, operator, value):
            yield "+=" if isinstance(operator, ast.Add) else "other", target, value
        case ast.Call(ast.Attribute(target, method), [*_, value]) if method in _ADDERS:
            yield "item", target, value


def _tested_by(node: ast.AST) -> ast.expr | None:
    """What a node tests for being there, as code does before it fills a cache."""
    match node:
        case (
            ast.Compare(_, [ast.In() | ast.NotIn()], [tested])
            | ast.Compare(tested, [ast.Is() | ast.IsNot()])
            | ast.Call(ast.Attribute(tested, "get" | "setdefault"))
            | ast.Try([ast.Return(ast.expr() as tested)])
            | ast.BoolOp(ast.Or(), [tested, *_])
            | ast.UnaryOp(ast.Not(), tested)
            | ast.If(tested)
        ):
            return tested
    return None


def _walk(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Every node that runs when these do, which leaves out the functions that they define."""
    pending = list(nodes)
    for node in pending:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield node
            pending += ast.iter_child_nodes(node)


def _name_of(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else node.func
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
