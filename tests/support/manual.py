"""The programs on a page of the manual.

A `python` block that starts with `# NAME.py` is that file, and the other `python` blocks are one program.
"""

import re


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def write_programs(page, folder):
    """Writes the files that the page names, and its program as `page.py`."""
    program = []
    for block in code_blocks(page, "python"):
        if named := re.match(r"# ([\w/]+\.py)\n", block):
            (folder / named[1]).parent.mkdir(exist_ok=True)
            (folder / named[1]).write_text(block, "utf-8")
        else:
            program.append(block)
    (folder / "page.py").write_text("\n".join(program), "utf-8")
