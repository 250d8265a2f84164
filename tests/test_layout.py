import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "vitfast"
LAYERS = [
    ["ops"],
    ["io"],
    ["nn"],
    ["_families"],
    ["_old_files"],
    ["training"],
    ["labelling"],
    ["vit", "bert", "vit_bert", "oscar", "vinvl"],
    ["_bench"],
    ["cli"],
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_modules(file):
    """Dotted names, whose last part may also be something in a module."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


def imported_packages(file):
    for top, *rest in (name.split(".") for name in imported_modules(file)):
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


def test_a_package_is_entered_by_its_front_door():
    intrusions = [
        (str(file.relative_to(PACKAGE)), name)
        for file in PACKAGE.rglob("*.py")
        for name in imported_modules(file)
        if len(parts := name.split(".")) > 2
        and parts[0] == "vitfast"
        and parts[1] != file.relative_to(PACKAGE).parts[0]
        and is_module(parts[1:3])
    ]
    assert not intrusions


def is_module(parts):
    return (path := PACKAGE.joinpath(*parts)).is_dir() or path.with_suffix(".py").exists()
