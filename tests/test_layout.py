import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "vitfast"
LAYERS = [
    ["ops"],
    ["io"],
    ["nn"],
    ["training"],
    ["vit", "bert", "vit_bert", "oscar", "vinvl"],
    ["_bench"],
    ["cli"],
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                top, *rest = filter(None, parts)
                if top == "vitfast" and rest and rest[0] in HEIGHT:
                    yield rest[0]


def test_imports_point_down():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(HEIGHT)
    upward = [
        (str(file.relative_to(PACKAGE)), other)
        for name in HEIGHT
        for file in (PACKAGE / name).rglob("*.py")
        for other in imported_packages(file)
        if HEIGHT[other] > HEIGHT[name]
    ]
    assert not upward
