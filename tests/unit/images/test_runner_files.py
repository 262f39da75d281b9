import ast

from toolcell_workers.engine.images.layers import read_runner


def test_an_image_gets_exactly_the_modules_of_proto_that_the_runner_needs():
    trees = {
        name.removeprefix("runner/").removesuffix(".py").replace("/", "."): ast.parse(source)
        for name, source in read_runner().items()
        if name.endswith(".py") and not name.endswith("__init__.py")
    }
    needed, pending = set(), [name for name in trees if name.startswith("toolcell_runner")]
    while pending:
        needed.add(name := pending.pop())
        for node in ast.walk(trees[name]):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("toolcell_proto."):
                pending += {node.module} - needed

    assert trees.keys() == needed
