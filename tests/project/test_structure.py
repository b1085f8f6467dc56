"""The design of the packages: which way imports go, what an adapter may touch, and what has a docstring."""

import ast
import doctest
import importlib
import inspect
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
import torch

import mta
from fused_optim import FusedOptimizer
from tests.support.extension_build import ROOT

# A module belongs to the longest of these names that it starts with. It imports no later layer.
LAYERS = [
    [
        "mta._C",
        "mta.runtime.tensors",
        "mta.caching",
        "mta.runtime.copy_on_write",
        "mta.runtime.tensor_subclasses",
        "mta.formats.registry",
    ],
    ["mta.tracing"],
    ["mta.scheduling"],
    ["mta.backends"],
    ["mta.runtime.launch"],
    ["mta.runtime.operands", "mta.kernel"],
    ["mta.formats.encoded"],
    ["mta.ops", "mta.applier"],
    ["mta"],
    ["fused_optim.groups", "fused_optim.callbacks", "fused_optim.patching"],
    ["fused_optim.cuda_graphs", "fused_optim.streams"],
    ["fused_optim.distributed", "fused_optim.offload", "fused_optim.state.spec"],
    ["fused_optim.options", "fused_optim.matrix"],
    ["fused_optim.state"],
    ["fused_optim.checkpoint.foreign"],
    ["fused_optim.rule", "fused_optim.constructor"],
    ["fused_optim.checkpoint", "fused_optim.amp"],
    ["fused_optim.step"],
    ["fused_optim.step.backward"],
    ["fused_optim.optimizer"],
    ["fused_optim.optimizers", "fused_optim.amp.scaler"],
    ["fused_optim.integrations"],
    ["fused_optim"],
    ["fused_optim.compat"],
    ["fused_optim.__main__"],
]

DYNAMIC_IMPORT = re.compile(r"import_module|__import__|resolve_name|sys\.modules")
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("mta", "fused_optim")
    for path in sorted((ROOT / package).rglob("*.py"))
}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}


def is_within(module, package):
    return module == package or module.startswith(f"{package}.")


OPTIM_MODULES = [name for name in TREES if is_within(name, "fused_optim")]
ADAPTERS = [name for name in OPTIM_MODULES if is_within(name, "fused_optim.compat")]


def get_layer(module):
    return max((len(name), layer) for layer, names in enumerate(LAYERS) for name in names if is_within(module, name))[1]


def get_imports(tree):
    """Returns our modules that `tree` imports, also inside functions, or names in a string that a call could import."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"line {node.lineno} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in TREES or name == "mta._C" else node.module for name in names)
        elif isinstance(node, ast.Call | ast.Subscript) and DYNAMIC_IMPORT.search(ast.unparse(node).partition("'")[0]):
            for text in (str(each.value) for each in ast.walk(node) if isinstance(each, ast.Constant)):
                # The prefix of an f-string may be completed to any public module.
                found.update(name for name in TREES if re.fullmatch(re.escape(text) + r"((?<=\.)[^_].*)?", name))
    return {name for name in found if is_within(name, "mta") or is_within(name, "fused_optim")}


IMPORTS = {module: get_imports(tree) for module, tree in TREES.items()}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def get_private_core_members():
    """Returns those that FusedOptimizer and the built-in optimizers define, or use on `self`."""
    names = set()
    for module in OPTIM_MODULES:
        if module == "fused_optim.optimizer" or is_within(module, "fused_optim.optimizers"):
            attributes = (node for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute))
            names.update(node.attr for node in attributes if getattr(node.value, "id", None) == "self")
            for cls in get_optimizer_classes(module):
                names.update(vars(cls))
    return set(filter(is_private, names))


def get_optimizer_classes(module):
    classes = (each for each in vars(importlib.import_module(module)).values() if inspect.isclass(each))
    return [each for each in classes if each.__module__ == module and issubclass(each, FusedOptimizer)]


def test_imports_go_only_to_lower_layers():
    upward = [(module, name) for module in TREES for name in IMPORTS[module] if get_layer(name) > get_layer(module)]
    assert not upward


def test_every_module_has_its_layer_in_the_table():
    unlisted = [name for name in OPTIM_MODULES if LAYERS[get_layer(name)] == ["fused_optim"]]
    assert unlisted == ["fused_optim"]


def test_imports_exist_and_form_no_cycle():
    graph = {module: IMPORTS[module] - {"mta._C"} for module in TREES}
    assert set().union(*graph.values()) <= TREES.keys()
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "source",
    [
        "def load():\n    import fused_optim.rule",
        "importlib.import_module('fused_optim.rule')",
        "__import__('fused_optim.rule')",
        "sys.modules['fused_optim.rule']",
        "sys.modules.get('fused_optim.rule')",
    ],
)
def test_hidden_imports_are_detected(source):
    assert get_imports(ast.parse(source)) == {"fused_optim.rule"}


def test_an_import_by_f_string_counts_for_every_module_that_it_can_name():
    assert "fused_optim.compat.deepspeed" in IMPORTS["fused_optim.compat._install"]


def test_mta_does_not_name_fused_optim():
    constants = [node for name in TREES if is_within(name, "mta") for node in ast.walk(TREES[name])]
    assert not [node.value for node in constants if isinstance(node, ast.Constant) and "fused_optim" in str(node.value)]


def test_no_module_imports_a_private_name():
    imports = [(name, node) for name in TREES for node in ast.walk(TREES[name]) if isinstance(node, ast.ImportFrom)]
    imports = [(name, node) for name, node in imports if node.module in TREES]
    assert not [(name, x.name) for name, node in imports for x in node.names if is_private(x.name) and x.name != "_C"]


LIST_CHANGES_TO_TORCH = """
import sys
import torch.distributed.checkpoint.state_dict, torch.distributed.fsdp, torch.distributed.optim

def take_snapshot():
    modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"}
    scopes = modules | {
        f"{name}.{key}": value
        for name, module in modules.items()
        for key, value in vars(module).items()
        if issubclass(type(value), type) and value.__module__ == name
    }
    return {f"{name}.{key}": value for name, scope in scopes.items() for key, value in vars(scope).items()}

before = take_snapshot()
import fused_optim
after = take_snapshot()
print(*(".".join(name.split(".")[-2:]) for name in before if after[name] is not before[name]))
"""


def test_importing_changes_only_what_must_precede_the_first_optimizer():
    output = subprocess.check_output([sys.executable, "-c", LIST_CHANGES_TO_TORCH], text=True)
    assert sorted(output.split()) == ["ZeroRedundancyOptimizer.__init__", "state_dict._init_optim_state"]


def test_only_mta_imports_its_extension():
    assert not [module for module in OPTIM_MODULES if "mta._C" in IMPORTS[module]]


def test_the_base_class_derives_directly_from_torchs():
    assert [cls.__name__ for cls in FusedOptimizer.__mro__] == ["FusedOptimizer", "Optimizer", "object"]


@pytest.mark.parametrize("package", ["fused_optim.compat", "fused_optim.optimizers"])
def test_no_subclass_overrides_a_private_member_of_the_core(package):
    private = get_private_core_members()
    if package == "fused_optim.optimizers":
        private &= vars(FusedOptimizer).keys()
    classes = [cls for module in OPTIM_MODULES if is_within(module, package) for cls in get_optimizer_classes(module)]
    assert classes and "_load" in private
    assert not [(cls, name) for cls in classes for name in private & vars(cls).keys()]


def test_no_adapter_reads_or_assigns_a_private_member_of_the_core():
    private = get_private_core_members()
    attributes = [
        (name, node) for name in ADAPTERS for node in ast.walk(TREES[name]) if isinstance(node, ast.Attribute)
    ]
    assert not [(name, node.attr) for name, node in attributes if node.attr in private]


def test_every_optimizer_has_a_class_statement():
    for module in ADAPTERS:
        defined = {node.name for node in TREES[module].body if isinstance(node, ast.ClassDef)}
        assert {cls.__name__ for cls in get_optimizer_classes(module)} <= defined


def get_public_definitions(scope):
    node_types = ast.ClassDef | ast.FunctionDef
    nodes = [node for node in scope.body if isinstance(node, node_types) and not node.name.startswith("_")]
    return [node for node in nodes if "overload" not in map(ast.unparse, node.decorator_list)]


def test_every_public_class_and_function_has_a_docstring():
    missing = [module for module in TREES if not ast.get_docstring(TREES[module])]
    missing += [
        f"{module}.{node.name}"
        for module in TREES
        for node in get_public_definitions(TREES[module])
        if not ast.get_docstring(node)
    ]
    assert not missing


def test_every_public_method_has_a_docstring_or_inherits_one():
    missing = []
    for module in TREES:
        for node in get_public_definitions(TREES[module]):
            cls = getattr(importlib.import_module(module), node.name)
            if isinstance(node, ast.ClassDef) and not getattr(cls, "_is_protocol", False):
                methods = {method.name for method in get_public_definitions(node)}
                missing += [
                    f"{module}.{node.name}.{name}" for name in methods if not inspect.getdoc(getattr(cls, name))
                ]
    assert not missing


@pytest.mark.parametrize("name", [name for name, path in PATHS.items() if ">>>" in path.read_text()])
def test_the_examples_in_docstrings(name):
    results = doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch, "mta": mta})
    assert results.attempted and not results.failed
