"""Which of the notebook's names a cell needs: those it may read before it has set them.

`model = Net()` needs no `model`, but `model = model.to(device)` does, so the analysis follows the
order of execution. Where it is unsure, it asks for the name.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xla_magic.serialization.cell_module import to_python

_DYNAMIC = {"exec", "eval", "globals", "locals", "vars", "get_ipython"}
_MAGICS_THAT_RUN_CODE = {"time", "timeit", "prun", "capture"}


@dataclass
class Names:
    reads: dict[str, frozenset[str]] = field(default_factory=dict)
    """Each name that may be needed, with the names that are sure to be set whenever it is read."""
    certain: set[str] = field(default_factory=set)
    """The reads that the cell cannot have set first."""
    binds: set[str] = field(default_factory=set)
    sure: set[str] = field(default_factory=set)
    """The names that are set whichever way the cell goes."""
    deferred: set[str] = field(default_factory=set)
    """Globals that the cell's own functions read, whenever they are called."""
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    dynamic: bool = False
    """Whether the cell may set names that cannot be seen here."""


def analyse(tree: ast.Module) -> Names:
    flow = _Flow()
    flow.block(tree.body)
    flow.names.sure = set(flow.sure)
    for name in list(flow.functions):
        flow.call(name)  # They may be called through a result, or by a later cell.
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            flow.names.attributes.add(node.attr)
        elif isinstance(node, ast.Import):
            flow.names.imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            flow.names.imports.update(f"{node.module}.{alias.name}" for alias in node.names)
            flow.names.imports.add(node.module)
    used = {*flow.names.reads, *flow.names.deferred}
    constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    for name in _named_in_strings(constants, used, flow.names.attributes):
        flow.names.reads[name] = frozenset()
    flow.names.dynamic |= bool(_DYNAMIC & (flow.names.reads.keys() | flow.names.deferred))
    return flow.names


def _named_in_strings(
    constants: Iterable[object], reads: set[str], attributes: set[str]
) -> Iterator[str]:
    """As in `'resume' in globals()`, and in pandas' `df.query('a > @limit')`."""
    for text in (one for one in constants if isinstance(one, str)):
        if "globals" in reads and text.isidentifier() and text not in ("In", "Out", "_"):
            yield text
        if {"query", "eval"} & attributes:
            yield from re.findall(r"(?<!\w)@([^\W\d]\w*)", text)


@dataclass(frozen=True)
class CodeNames:
    reads: frozenset[str]
    writes: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in_code(code: CodeType) -> CodeNames:
    """The globals that compiled code uses, nested functions and classes included."""
    reads, writes, attributes, imports = set(), set(), set(code.co_names), set()
    for step in dis.get_instructions(code):
        if step.opname in (
            "LOAD_GLOBAL",
            "LOAD_NAME",
            "LOAD_FROM_DICT_OR_GLOBALS",
            "DELETE_GLOBAL",
        ):
            reads.add(step.argval)
        elif step.opname == "STORE_GLOBAL":
            writes.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.add(step.argval)
    reads |= set(_named_in_strings(code.co_consts, reads, attributes))
    for inner in (names_in_code(one) for one in code.co_consts if isinstance(one, CodeType)):
        reads |= inner.reads
        writes |= inner.writes
        attributes |= inner.attributes
        imports |= inner.imports
    return CodeNames(*map(frozenset, (reads, writes, attributes, imports)))


class _Flow(ast.NodeVisitor):
    """Walks module-level code in the order in which it runs."""

    def __init__(self) -> None:
        self.names = Names()
        self.sure: set[str] = set()
        self.functions: dict[str, set[str]] = {}
        self._local: set[str] = set()
        self._class: set[str] | None = None

    def block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def read(self, name: str, *, now: bool = True) -> None:
        if name not in self.sure:
            before = self.names.reads.get(name, self.sure)
            self.names.reads[name] = frozenset(self.sure.intersection(before))
            if now and name not in self.names.binds:
                self.names.certain.add(name)
        self.call(name)

    def call(self, name: str) -> None:
        """A function reads its globals no sooner than it is first mentioned."""
        reads = self.functions.pop(name, None)
        if reads is not None:
            for inner in reads:
                self.read(inner, now=False)
            self.functions[name] = reads

    def bind(self, name: str | None) -> None:
        if name and self._class is not None:
            self._local.add(name)
        elif name:
            self.sure.add(name)
            self.names.binds.add(name)

    def branches(self, *paths: Iterable[ast.AST | None]) -> None:
        """Exactly one of these runs, so only what all of them set is sure afterwards."""
        start, ends = self.sure, []
        for path in paths:
            self.sure = set(start)
            self.block(path)
            ends.append(self.sure)
        self.sure = set.intersection(*ends)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.bind(node.id)
        elif node.id not in self._local:
            self.read(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.block([node.value, *node.targets])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.visit(ast.Name(node.target.id, ast.Load()))
        self.block([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.block([node.value, node.annotation, node.target if node.value else None])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self.names.binds.add(node.target.id)  # Possibly skipped, as in `a or (b := c)`.

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if alias.name == "*":
                self.names.dynamic = True
                continue
            root, dot, _ = alias.name.partition(".")
            if dot and not alias.asname:
                self.read(root, now=False)  # The notebook may have imported other parts of it.
            self.bind(alias.asname or root)

    visit_ImportFrom = visit_Import

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self.branches(node.body, node.orelse)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self.branches([node.target, *node.body], node.orelse, [])

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self.branches(node.body, node.orelse, [])

    def visit_Try(self, node: Any) -> None:
        start = set(self.sure)
        self.branches([*node.body, *node.orelse], *([handler] for handler in node.handlers))
        after, self.sure = self.sure, start
        self.block(node.finalbody)
        self.sure |= after

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self.block([node.type])
        self.bind(node.name)
        self.block(node.body)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self.branches(*([case] for case in node.cases), [])

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        self.bind(node.rest if isinstance(node, ast.MatchMapping) else node.name)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> None:
        first, *rest = node.generators
        self.visit(first.iter)
        body = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        with self._inner_scope():
            self.block([first.target, *first.ifs])
            for generator in rest:
                self.block([generator.iter, generator.target, *generator.ifs])
            self.block(body)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.visit(node.args)
        for name in self._body_reads(ast.Expr(node)):
            self.read(name, now=False)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.block([*node.decorator_list, node.args, node.returns])
        self._define(node, self._body_reads(node))

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.block([*node.decorator_list, *node.bases, *node.keywords])
        with self._inner_scope() as method_reads:
            self.block(node.body)
        self._define(node, method_reads)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
                texts = [str(one.value) for one in arguments if isinstance(one, ast.Constant)]
                runs_code = method.endswith("_magic") and _MAGICS_THAT_RUN_CODE & set(texts[:1])
                for text in texts:
                    for plain, braced in re.findall(r"\$(\w+)|\{([^{}]+)\}", text):
                        self._embedded(plain or braced)
                for text in texts[1:] if runs_code else ():
                    self._embedded(re.sub(r"^(\s*(-[nrp]\s*\d+|-\w+)\s)+", "", text).strip())

    def _embedded(self, text: str) -> None:
        with contextlib.suppress(SyntaxError, ValueError):
            self.block(ast.parse(to_python(text)).body)

    def _define(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, reads: set[str]
    ) -> None:
        self.bind(node.name)
        if self._class is not None:
            self._class |= reads
            return
        self.functions[node.name] = self.functions.get(node.name, set()) | reads
        if node.decorator_list:
            self.call(node.name)

    def _body_reads(self, node: ast.stmt) -> set[str]:
        """Let the compiler work out the scopes inside a function."""
        module = ast.fix_missing_locations(ast.Module([node], []))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        reads: set[str] = set()
        for inner in (names_in_code(one) for one in code.co_consts if isinstance(one, CodeType)):
            reads |= inner.reads
            self.names.binds |= inner.writes
        self.names.deferred |= reads
        return reads

    @contextlib.contextmanager
    def _inner_scope(self) -> Iterator[set[str]]:
        """A class body or a comprehension, whose names are not the module's."""
        outer = self._local, self._class
        self._local, self._class = set(self._local), set()
        yield self._class
        self._local, self._class = outer
