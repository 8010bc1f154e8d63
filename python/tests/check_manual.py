"""Read the manual's Python blocks as JSON, and print each use of something that the client lacks.

Nothing is run. A variable has the type that the client's annotations give it, until the end of its page.
"""

import ast
import collections
import inspect
import json
import re
import sys
import typing

import gpumem


class Anything(type):
    """Stands in for an engine, so that gpumem's module for it imports where the engine is not installed."""

    def __getattr__(cls, name):
        if name.startswith("_") or cls.__module__ != __name__:
            raise AttributeError(name)
        return Anything(name, (Exception,), {})


sys.modules["cupy"], sys.modules["torch"] = Anything("cupy", (), {}), Anything("torch", (), {})


class Checker(ast.NodeVisitor):
    """Each visit of an expression gives the module, a function, the class of a value, or None if it is not ours."""

    def __init__(self):
        self.variables = {"gpumem": gpumem}
        self.block = None

    def check(self, block):
        self.block = block
        try:
            self.visit(ast.parse(block["Text"]))
        except SyntaxError as error:
            self.report(error, error.msg)

    def report(self, where, message):
        print(f"{self.block['Page']}:{self.block['Line'] + where.lineno - 1}: {message}")

    def member(self, node, owner, name):
        if not (inspect.ismodule(owner) or (inspect.isclass(owner) and owner.__module__.startswith("gpumem"))):
            return None
        if not hasattr(owner, name) and not re.search(
            rf"\bself\.{name}\b|^    {name}:", inspect.getsource(owner), re.M
        ):
            self.report(node, f"{owner.__name__} has no {name}")
        return getattr(owner, name, None)

    def bind(self, target, meaning):
        if isinstance(target, ast.Name):
            self.variables[target.id] = meaning

    def visit_Name(self, node):
        return self.variables.get(node.id)

    def visit_Attribute(self, node):
        return self.member(node, self.visit(node.value), node.attr)

    def visit_Subscript(self, node):
        owner = self.visit(node.value)
        self.visit(node.slice)
        return gpumem.Tensor if owner in (gpumem.Attachment, gpumem.Weights, dict[str, gpumem.Tensor]) else None

    def visit_Call(self, node):
        function = self.visit(node.func)
        for argument in node.args + node.keywords:
            self.visit(argument)
        if not inspect.isfunction(function):
            return None
        signature = inspect.signature(function)
        receiver = [None] if "self" in signature.parameters else []
        try:
            signature.bind(*receiver, *node.args, **{keyword.arg: None for keyword in node.keywords})
        except TypeError as error:
            self.report(node, error)
        return typing.get_type_hints(function).get("return")

    def visit_Assign(self, node):
        meaning = self.visit(node.value)
        for target in node.targets:
            self.visit(target)
            self.bind(target, meaning)

    def visit_withitem(self, node):
        self.bind(node.optional_vars, self.visit(node.context_expr))

    def visit_ImportFrom(self, node):
        if node.module == "gpumem":
            for alias in node.names:
                self.variables[alias.asname or alias.name] = self.member(node, gpumem, alias.name)


if __name__ == "__main__":
    checkers = collections.defaultdict(Checker)
    for block in json.load(sys.stdin):
        checkers[block["Page"]].check(block)
