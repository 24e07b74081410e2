"""Prints the public Python of a checkout, one module to a line, with the parameters of each function.

To record a release: python tests/unit/released/python_names.py CHECKOUT >tests/unit/released/COMMIT.txt
"""

import ast
import re
import sys
from pathlib import Path


def parameters(function):
    args = function.args
    named = [each.arg for each in args.posonlyargs + args.args]
    keywords = ["*", *(each.arg for each in args.kwonlyargs)] if args.kwonlyargs else []
    return f"({','.join(name for name in named + keywords if name not in ('self', 'cls'))})"


def is_module(package, name):
    path = f"*/{package.replace('.', '/')}/{name}"
    return any(found for ending in ("", ".py") for found in Path(sys.argv[1]).glob(path + ending))


def names(body, prefix=""):
    for node in body:
        match node:
            case ast.ClassDef(name):
                yield prefix + name
                yield from names(node.body, f"{name}.")
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                is_plain = all(ast.unparse(each).endswith("method") for each in node.decorator_list)
                yield prefix + name + (parameters(node) if is_plain else "")
            case ast.Assign([target]) | ast.AnnAssign(target):
                yield from (prefix + each.id for each in ast.walk(target) if isinstance(each, ast.Name))
            case ast.ImportFrom(module) if module.startswith("glowplug_"):
                yield from (
                    each.asname or each.name for each in node.names if not is_module(module, each.name)
                )


def is_public(name):
    return not re.search(r"(^|\.)_(?!_init__)", name)


if __name__ == "__main__":
    for root in (Path(sys.argv[1], folder) for folder in ("operator", "runtime")):
        for path in sorted(root.rglob("*.py")):
            module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            print(module, *filter(is_public, names(ast.parse(path.read_text()).body)))
