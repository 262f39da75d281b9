import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.cli.prompt import is_complete


@pytest.mark.parametrize(
    "cell",
    [
        "",
        "1 + 1",
        "await work()",
        "x = = 1",
        "!ls 'a b",
        "%pip install 'pandas>=2'",
        "names = !ls",
        "x = [1,\n2]",
        "x = (7\n% 2\n!= 1)",
        "text = '''a\n\n!b\n'''",
        "!echo a \\\nb \\\nc",
        "if x: y\n",
        "@cache\ndef f():\n    x = 1\n    return x\n",
        "try:\n    f()\nexcept E:\n    pass\n",
        "match x:\n    case 1:\n        pass\n",
        "async with x:\n    await y\n",
        "for n in names:\n    !echo {n}\n    print(n)\n",
        "%%bash\necho a\n",
    ],
)
def test_a_cell_is_complete_at_its_last_line_and_not_before(cell):
    lines = cell.split("\n")
    verdicts = [is_complete("\n".join(lines[: count + 1])) for count in range(len(lines))]
    assert verdicts == [False] * (len(lines) - 1) + [True]


PIECES = ["!a", "%b", "%%", "x = ", "if x:", "\n", "    ", "(", ")", "'''", "\\", "\0", "\udcff", "\r", "é"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_gets_a_verdict(source):
    assert is_complete(source) in (True, False)
