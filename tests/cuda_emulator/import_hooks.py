"""Post-import hooks: a callback runs right after a module is imported, and does not trigger the import."""

import importlib.util
import sys


class _PostImportFinder:
    def __init__(self, name, callback):
        self.name, self.callback, self.is_searching = name, callback, False

    def find_spec(self, name, path, target=None):
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            exec_module = spec.loader.exec_module

            def exec_module_with_callback(module):
                exec_module(module)
                self.callback(module)

            spec.loader.exec_module = exec_module_with_callback
        return spec


def register_import_hook(name, callback):
    sys.meta_path.insert(0, _PostImportFinder(name, callback))
