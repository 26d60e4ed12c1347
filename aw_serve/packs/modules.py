"""Imports a pack's code from the bytes that were read for its digest, even if the files have since changed."""

import importlib.util
import itertools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from aw_serve.packs.listing import PackFiles

_numbers = itertools.count(1)


class PackModules:
    """An import finder that gives each load a new package, so that packs share no module and a retry starts afresh."""

    def __init__(self, files: PackFiles) -> None:
        self.folder = files.folder.absolute()
        self.code, self._name = files.code, f"aw_pack_{next(_numbers)}"

    def import_file(self, path: Path) -> ModuleType:
        package = ModuleSpec(self._name, None, is_package=True)
        package.submodule_search_locations = [str(self.folder)]
        sys.modules[self._name] = importlib.util.module_from_spec(package)
        sys.meta_path.insert(0, self)
        spec = self._spec(f"{self._name}.{path.stem}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        assert spec.loader
        spec.loader.exec_module(module)
        return module

    def unload(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for name in [name for name in [*sys.modules] if name.partition(".")[0] == self._name]:
            del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """The `sys.meta_path` hook, which Python calls for every import."""
        package, *parts = name.split(".")
        if package == self._name and parts:
            for file in (Path(*parts, "__init__.py"), Path(*parts).with_suffix(".py")):
                if file in self.code:
                    return self._spec(name, file)
        return None

    def _spec(self, name: str, file: Path) -> ModuleSpec:
        loader = _Loader(name, str(self.folder / file), self.code[file])
        spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        assert spec
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)
