"""Which of the notebook's names a cell needs: those it may read before it has set them.

`model = Net()` needs no `model`, but `model = model.to(device)` does, so the analysis follows the
order of execution. Where it is unsure, it asks for the name.

It must take whatever Python compiles, in time near its length. So the tree is walked without
recursion, sets of names are bits of an integer, and the source is compiled as text: compiling a
tree has a lower limit of depth.
"""

import ast
import contextlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xla_magic.state.code import facts
from xla_magic.state.code.cell_module import to_python

_DYNAMIC = {"exec", "eval", "globals", "locals", "vars", "get_ipython"}
_MAGICS_THAT_RUN_CODE = {"time", "timeit", "prun", "capture"}
_MAGICS_FLAGS = re.compile(r"^(\s*(-[nrp]\s*\d+|-\w+)\s)+")
_Steps = Iterator[ast.AST | None]
"""A visit gives the nodes within it, and goes on once each has been visited."""


@dataclass(frozen=True)
class NameSet:
    """A set of names as the bits of an integer. `places` has the position of each name's bit."""

    bits: int = 0
    places: Mapping[str, int] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.places and bool(self.bits >> self.places[name] & 1)

    def __len__(self) -> int:
        return self.bits.bit_count()


@dataclass
class Names:
    reads: dict[str, NameSet] = field(default_factory=dict)
    """Each name that may be needed, with the names that are sure to be set whenever it is read."""
    certain: set[str] = field(default_factory=set)
    """The reads that the cell cannot have set first."""
    binds: set[str] = field(default_factory=set)
    sure: set[str] = field(default_factory=set)
    """The names that are set whichever way the cell goes."""
    deferred: set[str] = field(default_factory=set)
    """Globals that the cell's own functions read, whenever they are called."""
    asked_for: set[str] = field(default_factory=set)
    """Strings that it may look up as names, as in `"x" in locals()`."""
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    dynamic: bool = False
    """Whether the cell may set names that cannot be seen here."""


def analyse(source: str | bytes) -> Names:
    """Find the names of a cell. Raise SyntaxError or ValueError if it is not Python."""
    flow = _Flow()
    tree = flow.parse(source)
    flow.walk(tree.body)
    names = flow.names
    names.sure = {name for name in flow.places if name in NameSet(flow.sure, flow.places)}
    flow.mention(list(flow.functions))  # They may be called through a result, or by a later cell.
    names.reads = {name: NameSet(bits, flow.places) for name, bits in flow.reads.items()}
    constants = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            constants.append(node.value)
        elif isinstance(node, ast.Attribute):
            names.attributes.add(node.attr)
        elif isinstance(node, ast.Import):
            names.imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.imports.update(f"{node.module}.{alias.name}" for alias in node.names)
            names.imports.add(node.module)
    used = {*names.reads, *names.deferred}
    names.reads |= dict.fromkeys(
        facts.named_in_strings(constants, used, names.attributes), NameSet()
    )
    if used & {"locals", "vars", "dir"}:
        names.asked_for = set(facts.named_in_strings(constants, ["globals"], ()))
    names.dynamic |= bool(_DYNAMIC & (names.reads.keys() | names.deferred))
    return names


class _Flow:
    """Walks module-level code in the order in which it runs."""

    def __init__(self) -> None:
        self.names = Names()
        self.places: dict[str, int] = {}
        """Each name's bit."""
        self.sure = 0
        self.reads: dict[str, int] = {}
        self.functions: dict[str, set[str]] = {}
        """What each function or class reads when it is called."""
        self._called: dict[str, int] = {}
        """What was sure at every mention of each. A mention with more that is sure adds nothing."""
        self._read_by_functions: set[str] = set()
        self._code: dict[tuple[str, int], list[CodeType]] = {}
        self._local = 0
        """The names that the class bodies and comprehensions around this point have set."""
        self._class: set[str] | None = None
        """Within such a scope, what the functions that it defines read."""

    def parse(self, source: str | bytes) -> ast.Module:
        """Parse it, and compile it too, so that the compiler works out the functions' scopes."""
        tree = facts.parsed(source)
        waiting = facts.inner_code(facts.compiled(source))
        self._code = {}
        while waiting:
            code = waiting.pop()
            is_named = code.co_name.isidentifier() or code.co_name == "<lambda>"
            if is_named and code.co_flags & inspect.CO_OPTIMIZED:
                self._code.setdefault((code.co_name, code.co_firstlineno), []).append(code)
            else:  # A class body, a comprehension, or the scope of type parameters.
                waiting += facts.inner_code(code)
        return tree

    def walk(self, nodes: Iterable[ast.AST]) -> None:
        stack: list[_Steps] = [iter(nodes)]
        while stack:
            for node in filter(None, stack[-1]):
                visit = getattr(self, f"visit_{type(node).__name__}", ast.iter_child_nodes)
                stack.append(iter(visit(node) or ()))
                break
            else:
                stack.pop()

    def read(self, name: str, *, now: bool = True) -> None:
        if self._note_read(name, self.sure) and now and name not in self.names.binds:
            self.names.certain.add(name)
        self.mention([name])

    def mention(self, names: list[str]) -> None:
        """A function reads its globals no sooner than it is first mentioned."""
        while names:
            name = names.pop()
            before = self._called.get(name)
            if name in self.functions and (before is None or before & ~self.sure):
                self._called[name] = sure = self.sure if before is None else before & self.sure
                for inner in self.functions[name]:
                    self._note_read(inner, sure)
                self._read_by_functions |= self.functions[name]
                names += self.functions[name]

    def bind(self, name: str | None) -> None:
        if name and self._class is not None:
            self._local |= self._bit(name)
        elif name:
            self.sure |= self._bit(name)
            self.names.binds.add(name)

    def branches(self, *paths: Iterable[ast.AST | None]) -> _Steps:
        """Exactly one of these runs, so only what all of them set is sure afterwards."""
        start = self.sure
        common = -1  # All bits are set.
        for path in paths:
            self.sure = start
            yield from path
            common &= self.sure
        self.sure = common

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.bind(node.id)
        elif not self._local & self._bit(node.id):
            self.read(node.id)

    def visit_Assign(self, node: ast.Assign) -> _Steps:
        yield from [node.value, *node.targets]

    def visit_AugAssign(self, node: ast.AugAssign) -> _Steps:
        if isinstance(node.target, ast.Name):
            yield ast.Name(node.target.id, ast.Load())
        yield from [node.value, node.target]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> _Steps:
        yield from [node.value, node.annotation, node.target if node.value else None]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> _Steps:
        yield node.value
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

    def visit_If(self, node: ast.If) -> _Steps:
        yield node.test
        yield from self.branches(node.body, node.orelse)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> _Steps:
        yield node.iter
        yield from self.branches([node.target, *node.body], node.orelse, [])

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> _Steps:
        yield node.test
        yield from self.branches(node.body, node.orelse, [])

    def visit_Try(self, node: Any) -> _Steps:
        start = self.sure
        handlers = ([handler] for handler in node.handlers)
        yield from self.branches([*node.body, *node.orelse], *handlers)
        after = self.sure
        self.sure = start
        yield from node.finalbody
        self.sure |= after

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> _Steps:
        yield node.type
        self.bind(node.name)
        yield from node.body

    def visit_Match(self, node: ast.Match) -> _Steps:
        yield node.subject
        yield from self.branches(*([case] for case in node.cases), [])

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> _Steps:
        yield from ast.iter_child_nodes(node)
        self.bind(node.rest if isinstance(node, ast.MatchMapping) else node.name)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> _Steps:
        first, *rest = node.generators
        yield first.iter
        with self._inner_scope():
            yield from [first.target, *first.ifs]
            for generator in rest:
                yield from [generator.iter, generator.target, *generator.ifs]
            yield from [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Lambda(self, node: ast.Lambda) -> _Steps:
        yield node.args
        for name in self._body_reads("<lambda>", node.lineno):  # The first takes its whole line's.
            self.read(name, now=False)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> _Steps:
        yield from [*node.decorator_list, node.args, node.returns]
        first_line = min(part.lineno for part in (node, *node.decorator_list))
        # A decorator in brackets may begin below its `@`, where the code is said to begin.
        lines = range(first_line, 0, -1) if node.decorator_list else [first_line]
        line = next((line for line in lines if (node.name, line) in self._code), 0)
        self._define(node, self._body_reads(node.name, line))

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> _Steps:
        yield from [*node.decorator_list, *node.bases, *node.keywords]
        with self._inner_scope() as method_reads:
            yield from node.body
        self._define(node, method_reads)

    def visit_Call(self, node: ast.Call) -> _Steps:
        yield from ast.iter_child_nodes(node)
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
                texts = [str(part.value) for part in arguments if isinstance(part, ast.Constant)]
                runs_code = method.endswith("_magic") and _MAGICS_THAT_RUN_CODE & set(texts[:1])
                for text in texts:
                    for plain, braced in facts.SHELL_EXPANSION.findall(text):
                        yield from self._embedded(plain or braced)
                if runs_code:
                    for text in texts[1:]:
                        yield from self._embedded(_MAGICS_FLAGS.sub("", text).strip())

    def _embedded(self, text: str) -> _Steps:
        outer = self._code
        try:
            tree = self.parse(to_python(text))
        except (SyntaxError, ValueError):  # Braces in a shell command need not hold Python.
            return
        yield from tree.body
        self._code = outer

    def _bit(self, name: str) -> int:
        return 1 << self.places.setdefault(name, len(self.places))

    def _note_read(self, name: str, sure: int) -> bool:
        """Note a read, and say whether the notebook's value may be needed for it."""
        if sure & self._bit(name):
            return False
        self.reads[name] = self.reads.get(name, sure) & sure
        return True

    def _define(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, reads: set[str]
    ) -> None:
        self.bind(node.name)
        if self._class is not None:
            self._class |= reads
            return
        self.functions.setdefault(node.name, set()).update(reads)
        self._called.pop(node.name, None)
        # A function that was mentioned earlier may call this one from now on.
        if node.decorator_list or node.name in self._read_by_functions:
            self.mention([node.name])

    def _body_reads(self, name: str, line: int) -> set[str]:
        reads: set[str] = set()
        for used in map(facts.of_code, self._code.pop((name, line), ())):
            reads |= used.reads
            self.names.binds |= used.writes
        self.names.deferred |= reads
        return reads

    @contextlib.contextmanager
    def _inner_scope(self) -> Iterator[set[str]]:
        """Enter a class body or a comprehension, whose names are not the module's."""
        outer = self._local, self._class
        self._class = set()
        yield self._class
        self._local, self._class = outer
