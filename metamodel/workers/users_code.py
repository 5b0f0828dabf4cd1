"""The files that a user's family or objective is made of: to tell when they change, and to send them to a cluster.

They are found by reading the code, not by running it, so every process finds the same ones.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from metamodel.errors import MetamodelError

DATA_SUFFIXES = (".xml", ".urdf", ".json", ".toml", ".yaml", ".yml", ".npy", ".npz")

_as_imported: dict[str, tuple[ModuleSpec, bytes]] = {}


def users_modules(module: str) -> dict[str, Path]:
    """The file of `module`, and of all that it imports, however indirectly, apart from installed libraries."""
    own_package, found = module.partition(".")[0], dict[str, Path]()
    waiting, seen = [module], set()
    while waiting:
        if (name := waiting.pop()) in seen or not name:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        package, path = name.partition(".")[0], _file(name)
        if path and package != "metamodel" and (package == own_package or not _is_library(package, path)):
            found[name] = path
            waiting += _imports(path, name if path.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(found.items()))


def code_digest(*modules: str, apart_from: str = "") -> str:
    """Of these modules, their helpers, and the data files beside them that they name. Empty if there are none."""
    if "__main__" in modules and not _file("__main__"):
        raise MetamodelError("a family or an objective must be defined in a file, so that edits to it can be noticed")
    contents = []
    for name, path in (item for module in modules for item in users_modules(module).items()):
        contents += [_text_as_imported(name, path)] if name != apart_from else []
        contents += [file.read_bytes() for file in _named_files(path)]
    digests = b"".join(hashlib.sha256(content).digest() for content in contents)
    return hashlib.sha256(digests).hexdigest()[:12] if contents else ""


def _text_as_imported(name: str, path: Path) -> bytes:
    """Python goes on running the old text of an edited module. What that makes must not be filed under the new."""
    text = path.read_bytes()
    if spec := getattr(sys.modules.get(name), "__spec__", None):  # a reload makes another
        known_spec, known_text = _as_imported.get(name, (None, text))
        if known_spec is spec and known_text != text:
            raise MetamodelError(f"{path} has changed since it was imported; reload it, or start Python again")
        _as_imported[name] = spec, text
    return text


def _file(name: str) -> Path | None:
    origin = getattr(sys.modules[name], "__file__", None) if name in sys.modules else getattr(_spec(name), "origin", "")
    return Path(origin) if origin and os.path.isfile(origin) else None


def _spec(name: str) -> ModuleSpec | None:
    """Without importing the packages above it. The command line also looks in the current folder."""
    parent, _, last = name.rpartition(".")
    with suppress(ImportError, ValueError):
        if not parent:
            return find_spec(name) or PathFinder.find_spec(name, [os.getcwd()])
        if folders := getattr(_spec(parent), "submodule_search_locations", None):
            return PathFinder.find_spec(last, list(folders))
    return None


def _is_library(package: str, path: Path) -> bool:
    return package in sys.stdlib_module_names or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _nodes(path: Path) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):  # compiled code; or broken, which importing it will report
        yield from ast.walk(ast.parse(path.read_bytes()))


def _imports(path: Path, package: str) -> Iterator[str]:
    """Names that may be modules, wherever in the file they are imported."""
    for node in _nodes(path):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                with suppress(ImportError):
                    source = resolve_name("." * level + (module or ""), package)
                    yield from (f"{source}.{alias.name}" for alias in names)
            case ast.Call(ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(name))]):
                yield name


def _named_files(path: Path) -> list[Path]:
    """A name may be joined to a folder's, so the folders that the module names are tried too."""
    texts = {node.value for node in _nodes(path) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    folders = [path.parent, *(path.parent / text for text in texts if text.isidentifier())]
    files = {folder / text for text in texts if text.endswith(DATA_SUFFIXES) for folder in folders}
    return sorted(filter(os.path.isfile, files))
