import ast
import re
from pathlib import Path

import anybit

PACKAGES = ("engine", "serve", "apps")
# Where several packages have a member of one name, the object's name tells whose is meant.
OURS = re.compile(r"(?i)engine|core|inputs|chat|runner|scheduler")


def private_names(source):
    """Those that a module defines, and those that it takes from other objects or modules."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_":
            owner = ast.unparse(node.value)
            defined.add(node.attr) if owner in ("self", "cls") else used.add((owner, node.attr))
        elif isinstance(node, ast.ImportFrom):
            used.update((node.module, each.name) for each in node.names)
    return {each for each in defined if each[0] == "_" != each[-1]}, used


def trespasses(sources):
    names = {path: private_names(source) for path, source in sources.items()}
    for package in PACKAGES:
        outside = [path for path in names if path.parts[0] != package]
        private = set().union(*(names[path][0] for path in names if path not in outside))
        elsewhere = set().union(*(names[path][0] for path in outside))
        for path in outside:
            for owner, name in names[path][1]:
                if name in private and (name not in elsewhere or OURS.search(owner)):
                    yield f"{path.as_posix()}: {owner}.{name}"


def test_no_other_package_uses_private_members_of_the_engine_the_server_or_the_apps():
    root = Path(anybit.__file__).parent
    sources = {path.relative_to(root): path.read_bytes() for path in root.rglob("*.py")}
    sources[Path("serve/planted.py")] = "self.engine._route, some._inbox"
    assert sorted(trespasses(sources)) == [
        "serve/planted.py: self.engine._route",
        "serve/planted.py: some._inbox",
    ]
