"""Tells from a model's source whether an attribute's value can reach the loss.

It goes by names alone, and answers no for code whose source it cannot read.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import lru_cache

from torch import nn

_RETURNED = {".forward", ".training_step"}
_BEFORE_STEP_METHODS = ("forward", "training_step", "on_train_batch_start")
_FRAMEWORK_CLASSES = (
    "builtins",
    "torch.nn.modules.module",
    "lightning",
    "pytorch_lightning",
    "transformers.modeling_utils",
    "transformers.generation",
)


def reaches_loss(model: nn.Module, path: str, begins_epoch: bool = False) -> bool:
    """Whether the value that the attribute at `path` has before a step can affect the loss."""
    *children, attribute = path.split(".")
    earlier = _BEFORE_STEP_METHODS + ("on_train_epoch_start",) * begins_epoch
    # A method's name stands for what it returns, as does a property's.
    dependent, is_returned = {f".{attribute}"}, False
    for depth in range(len(children), -1, -1):
        kind = type(model.get_submodule(".".join(children[:depth])))
        if depth < len(children) and kind.__module__.startswith("torch."):
            continue  # It is a container or a wrapper.
        methods = _all_methods(kind)
        if any(m.name in earlier and _sets_first(m, attribute) for m in methods):
            return False
        dependent = {name for name in dependent if name.startswith(".")} - _RETURNED
        if is_returned:
            dependent.add(f".{children[depth]}")
        count = 0
        while count < (count := len(dependent)):
            for method in methods:
                dependent |= set(_dependents(method.body, method.name, dependent))
        is_returned = bool(dependent & _RETURNED)
    return is_returned


def is_carried(kind: type, attribute: str) -> bool:
    """Whether a method gives the attribute a new value after it has used the earlier one."""
    for method in _all_methods(kind):
        nodes = list(ast.walk(method))
        # A lazily built table is tested and returned, so those two uses do not count as reads.
        heads = [n if isinstance(n, ast.Return) else getattr(n, "test", None) for n in nodes]
        skipped = {id(node) for head in heads if head for node in ast.walk(head)}
        uses = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr == attribute]
        reads = [n.lineno for n in uses if isinstance(n.ctx, ast.Load) and id(n) not in skipped]
        for node in nodes:
            if isinstance(node, ast.stmt) and f".{attribute}" in _changed(node, method.name):
                last = node.end_lineno or node.lineno
                if isinstance(node, ast.AugAssign) or any(line <= last for line in reads):
                    return True
    return False


def _all_methods(kind: type) -> list[ast.FunctionDef]:
    bases = (base for base in kind.__mro__ if not base.__module__.startswith(_FRAMEWORK_CLASSES))
    return [method for base in bases for method in _methods(base)]


@lru_cache(maxsize=64)
def _methods(kind: type) -> list[ast.FunctionDef]:
    methods = []
    for member in vars(kind).values():
        function = member.fget if isinstance(member, property) else member
        try:
            if inspect.isfunction(function) and function.__name__ != "__init__":
                methods += ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (OSError, SyntaxError, TypeError):
            continue
    return [method for method in methods if isinstance(method, ast.FunctionDef)]


def _sets_first(method: ast.FunctionDef, attribute: str) -> bool:
    """Whether the first statement that names the attribute overwrites it without reading it."""
    for statement in method.body:
        uses = [n for n in ast.walk(statement) if getattr(n, "attr", None) == attribute]
        if uses:
            is_stored = all(isinstance(getattr(use, "ctx", None), ast.Store) for use in uses)
            is_updated = any(getattr(n, "target", None) in uses for n in ast.walk(statement))
            return is_stored and not is_updated and not isinstance(statement, ast.If)
    return False


def _dependents(
    statements: list[ast.stmt], method: str, known: set[str], is_conditional: bool = False
) -> Iterator[str]:
    """Yield the names that depend on the `known` ones, through a value or a condition."""
    for statement in statements:
        heads = [getattr(statement, field, None) for field in ("value", "test", "iter")]
        depends = is_conditional or any(known & _names(head, method) for head in heads if head)
        for field in ("body", "orelse", "finalbody"):
            yield from _dependents(getattr(statement, field, []), method, known, depends)
        if not depends:
            continue
        match statement:
            case ast.Return(ast.expr()):
                yield f".{method}"
            case ast.Expr(ast.Call(ast.Attribute(_, "backward" | "manual_backward"))):
                yield f".{method}"
            case _:
                yield from _changed(statement, method)


def _changed(statement: ast.stmt, method: str) -> Iterator[str]:
    match statement:
        case ast.Assign(targets):
            yield from (name for target in targets for name in _targets(target, method))
        case ast.AugAssign(target) | ast.AnnAssign(target) | ast.For(target):
            yield from _targets(target, method)
        case ast.Expr(ast.Call(ast.Attribute(tensor, name))) if name.endswith("_"):
            yield from _targets(tensor, method)


def _names(node: ast.AST, method: str) -> set[str]:
    """Return the names in `node`: `.name` for an attribute, and `method:name` for a local."""
    return {
        f".{each.attr}" if isinstance(each, ast.Attribute) else f"{method}:{each.id}"
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute | ast.Name)
    }


def _targets(node: ast.expr, method: str) -> Iterator[str]:
    match node:
        case ast.Name(name):
            yield f"{method}:{name}"
        case ast.Subscript(owner) | ast.Attribute(owner, "data") | ast.Call(ast.Attribute(owner)):
            yield from _targets(owner, method)
        case ast.Attribute(_, name):
            yield f".{name}"
        case ast.Tuple(elements) | ast.List(elements):
            for element in elements:
                yield from _targets(element, method)
