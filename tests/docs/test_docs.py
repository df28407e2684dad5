"""The references say what the code has, and every link leads somewhere."""

import ast
import inspect
import re
from pathlib import Path

import modelshelf
from modelshelf import servers
from modelshelf.cli._parser import build_parser
from modelshelf_sidecar.config.options import GATEWAY_OPTIONS, OPTIONS
from modelshelf_sidecar.contract import wire
from modelshelf_sidecar.web.routes import ROUTES

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def words(*pages):
    """Those that are set as code."""
    text = " ".join((ROOT / "docs" / page).read_text() for page in pages)
    return set(re.findall(r"[\w/{}.-]+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def test_the_settings_and_commands():
    for options, page in (OPTIONS, "cli.md"), (GATEWAY_OPTIONS, "gateway.md"):
        rows = re.findall(r"^\| `--.*?\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
        assert set(re.findall(r"--[\w-]+", " ".join(rows))) == {option.flag for option in options}
    commands = re.findall(r"^    (\w+) ", build_parser().format_help(), re.MULTILINE)
    assert len(commands) > 10
    assert not set(commands) - words("cli.md")


def test_the_routes_and_their_fields():
    answers = wire.Loaded, wire.ModelStatus, wire.Stats, wire.Verified, wire.ModelPage
    fields = {field for answer in answers for field in answer.__annotations__}

    assert not {route.path for route in ROUTES} - words("http.md")
    assert not fields - words("http.md")


def test_the_python_names_methods_and_arguments():
    names = {*modelshelf.__all__, *inspect.signature(modelshelf.Predictor).parameters}
    for kind in modelshelf.Predictor, modelshelf.Client:
        names |= {name for name in dir(kind) if not name.startswith("_")}

    assert names - words("python.md") <= {"runtimes"}
    assert not set(servers.__all__) - words("servers/README.md")


def test_the_files_classes_and_functions_that_the_architecture_names():
    packages = ROOT / "sidecar/modelshelf_sidecar", ROOT / "predictor/modelshelf"
    defined = set()
    for file in (file for package in packages for file in package.rglob("*.py")):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                methods = (
                    part
                    for part in node.body
                    if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef)
                )
                defined |= {node.name, *(f"{node.name}.{method.name}" for method in methods)}
    named = set(re.findall(r"`([\w/.]+)`", (ROOT / "docs/architecture.md").read_text()))
    paths = {word for word in named if any((top / word).exists() for top in (ROOT, *packages))}
    parts = {
        f"{p.name}/" for top in packages for p in top.iterdir() if (p / "__init__.py").exists()
    }

    assert named - paths - defined == {"await", "revision", "report", "release"} - defined
    assert parts <= paths


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            there = page.parent / target if target else page
            assert there.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", there.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, target, anchor)
