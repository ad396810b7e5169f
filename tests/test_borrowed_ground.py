"""Only `jitcore/_torch` names private parts of torch, and only `jitcore/_process.py` changes the whole process."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import jitcore

PACKAGE = Path(jitcore.__file__).parent
FOLDERS = PACKAGE, PACKAGE / "passes", PACKAGE / "executors"  # the last two are links, which `rglob` does not follow
FILES = {path for folder in FOLDERS for path in folder.rglob("*.py") if "_torch" not in path.relative_to(PACKAGE).parts}
TREES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(FILES)}

_SAMPLES = torch.Tensor, torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.UntypedStorage, ShapeEnv
_SAMPLES += (torch.ones(1, requires_grad=True).sin().grad_fn, torch.nn.Module(), torch.autograd.Function)
PRIVATE_ATTRIBUTES = {name for sample in _SAMPLES for name in dir(sample) if re.fullmatch(r"_[a-z]\w*", name)}
PRIVATE_PATH = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._(?!_)\w[\w.]*|_torch\.C")
PROCESS_WIDE = re.compile(r"gc\.(dis|en)able|sys\.set\w+|warnings\.(catch_warnings|simplefilter|filterwarnings)")


def private_uses(tree):
    """Yield each import, dotted name, string or attribute of another's object that names a private part of torch."""
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                texts = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                texts = [f"{module}.{alias.name}" for alias in names]
            case ast.Constant(value=str(text)):
                texts = [text]
            case ast.Attribute(value=owner, attr=name):
                texts = [ast.unparse(node)]
                is_ours = name in defined or ast.unparse(owner) == "self" or ast.unparse(owner).endswith("aten")
                if name in PRIVATE_ATTRIBUTES and not is_ours:
                    yield texts[0]
            case _:
                texts = []
        yield from filter(PRIVATE_PATH.fullmatch, texts)


@pytest.mark.parametrize(
    "source", ["import torch._dynamo", "from torch import _C", "torch.cuda._lazy_init()", "x._base", "m = 'torch._C'"]
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(private_uses(ast.parse(source)))


def test_private_parts_of_torch_are_named_in_one_package():
    assert len(TREES) > 200
    assert [(path, use) for path, tree in TREES.items() for use in private_uses(tree)] == []


def test_the_process_is_changed_in_one_module():
    def changes_it(tree):
        calls = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        return any(map(PROCESS_WIDE.fullmatch, calls))

    # The lookasides of `warnings` make the changes that the program itself asks for.
    ours = {path: tree for path, tree in TREES.items() if not path.startswith("frontend/lookasides/python/")}
    assert [path for path, tree in ours.items() if changes_it(tree)] == ["_process.py"]
