"""Which of the notebook's names a cell needs: those it may read before it has set them.

`model = Net()` needs no `model`, but `model = model.to(device)` does, so the analysis follows the
order of execution. Where it is unsure, it asks for the name.

It must take whatever Python compiles, however deeply that is nested. So the tree is walked without
recursion, and the source is compiled as text: compiling a tree has a lower limit of depth.
"""

import ast
import contextlib
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xla_magic.state.code import cell_module, facts

NameSet = frozenset[str]
_DYNAMIC = {"exec", "eval", "globals", "locals", "vars", "get_ipython"}
_Steps = Iterator[ast.AST | None]
"""A visit gives the nodes within it, and goes on once each has been visited."""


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
    flow.walk(tree)
    flow.mention(list(flow.functions))  # They may be called through a result, or by a later cell.
    names = flow.names
    names.sure = set(flow.sure)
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
    for name in facts.named_in_strings(constants, used, names.attributes):
        names.reads[name] = NameSet()
    if used & {"locals", "vars", "dir"}:
        names.asked_for = set(facts.named_in_strings(constants, ["globals"], ()))
    names.dynamic |= bool(_DYNAMIC & used)
    return names


class _Flow:
    """Walks module-level code in the order in which it runs."""

    def __init__(self) -> None:
        self.names = Names()
        self.sure = NameSet()
        """The names that are set on every way to this point."""
        self.functions: dict[str, set[str]] = {}
        """What each function or class reads when it is called."""
        self._called: dict[str, NameSet] = {}
        """What was sure at every mention of each. A mention with more that is sure adds nothing."""
        self._read_by_functions: set[str] = set()
        self._code: dict[tuple[str, int], list[CodeType]] = {}
        self._local = NameSet()
        """The names that the class bodies and comprehensions around this point have set."""
        self._class: set[str] | None = None
        """Within such a scope, what the functions that it defines read."""

    def parse(self, source: str | bytes) -> ast.Module:
        """Parse it, and compile it too, so that the compiler works out the functions' scopes."""
        waiting = facts.inner_code(facts.compiled(source))
        for code in waiting:
            is_named = code.co_name.isidentifier() or code.co_name == "<lambda>"
            if is_named and code.co_flags & inspect.CO_OPTIMIZED:
                self._code.setdefault((code.co_name, code.co_firstlineno), []).append(code)
            else:  # A class body, a comprehension, or the scope of type parameters.
                waiting += facts.inner_code(code)
        return facts.parsed(source)

    def walk(self, tree: ast.AST) -> None:
        stack: list[_Steps] = [iter([tree])]
        while stack:
            node = next(filter(None, stack[-1]), None)
            if node is None:
                stack.pop()
            elif isinstance(node, ast.expr):
                stack.append(self._expression(node))
            else:
                stack.append(self._statement(node))

    def mention(self, names: list[str]) -> None:
        """A function reads its globals no sooner than it is first mentioned."""
        for name in names:
            before = self._called.get(name)
            if name in self.functions and (before is None or not before <= self.sure):
                self._called[name] = self.sure if before is None else before & self.sure
                for inner in self.functions[name]:
                    self._note_read(inner, self._called[name])
                names += self.functions[name]
                self._read_by_functions |= self.functions[name]

    def _read(self, name: str, *, is_now: bool = True) -> None:
        if is_now and name not in self.names.binds:
            self.names.certain.add(name)
        self._note_read(name, self.sure)
        self.mention([name])

    def _note_read(self, name: str, sure: NameSet) -> None:
        if name not in sure:
            before = self.names.reads.get(name)
            self.names.reads[name] = sure if before is None else before & sure

    def _bind(self, name: str) -> None:
        if self._class is not None:
            self._local |= {name}
        else:
            self.sure |= {name}
            self.names.binds.add(name)

    def _expression(self, node: ast.expr) -> _Steps:
        match node:
            case ast.Name(name, ast.Store()):
                self._bind(name)
            case ast.Name(name) if name not in self._local:
                self._read(name)
            case ast.NamedExpr(target, value):
                yield value
                self.names.binds.add(target.id)  # Possibly skipped, as in `a or (b := c)`.
            case ast.Lambda(arguments):
                yield arguments
                for name in self._body_reads("<lambda>", node.lineno):  # All those of its line.
                    self._read(name, is_now=False)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                with self._inner_scope():
                    for clause in node.generators:
                        yield from [clause.iter, clause.target, *clause.ifs]
                    yield from (
                        [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                    )
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
                yield from ast.iter_child_nodes(node)
                texts = [str(part.value) for part in arguments if isinstance(part, ast.Constant)]
                yield from self._magic(method, texts)
            case _:
                yield from ast.iter_child_nodes(node)

    def _magic(self, method: str, texts: list[str]) -> _Steps:
        for name in set(facts.named_in_commands(texts)) - self._local:
            self._read(name, is_now=False)
        for source in cell_module.code_in_magic(method, texts):
            outer = self._code
            self._code = {}
            with contextlib.suppress(SyntaxError, ValueError):  # It may be the magic's own options.
                yield self.parse(source)
            self._code = outer

    def _statement(self, node: ast.AST) -> _Steps:
        match node:
            case ast.Assign(targets, value):
                yield from [value, *targets]
            case ast.AugAssign(ast.Name(name) as target, _, value):
                yield from [ast.Name(name, ast.Load()), value, target]
            case ast.AnnAssign(target, annotation, value):
                yield from [value, annotation, target if value else None]
            case ast.alias("*"):
                self.names.dynamic = True
            case ast.alias(name, alias):
                root, dot, _ = name.partition(".")
                if dot and not alias:
                    self._read(root, is_now=False)  # The notebook may have imported more of it.
                self._bind(alias or root)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield from self._definition(node)
            case (
                ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                self._bind(name)
                yield from ast.iter_child_nodes(node)
            case _:
                yield from self._control_flow(node)

    def _control_flow(self, node: Any) -> _Steps:
        match node:
            case ast.If(test, body, orelse):
                yield test
                yield from self._branches(body, orelse)
            case ast.While(test, body, orelse):
                yield test
                yield from self._branches(body, orelse, [])
            case ast.For(target, over, body, orelse) | ast.AsyncFor(target, over, body, orelse):
                yield over
                yield from self._branches([target, *body], orelse, [])
            case ast.Match(subject, cases):
                yield subject
                yield from self._branches(*([case] for case in cases), [])
            case _ if hasattr(node, "finalbody"):
                start = self.sure
                handlers = ([handler] for handler in node.handlers)
                yield from self._branches([*node.body, *node.orelse], *handlers)
                after = self.sure
                self.sure = start
                yield from node.finalbody
                self.sure |= after
            case _:
                yield from ast.iter_child_nodes(node)

    def _branches(self, *paths: Iterable[ast.AST]) -> _Steps:
        """Exactly one of these runs, so only what all of them set is sure afterwards."""
        start = self.sure
        ends = []
        for path in paths:
            self.sure = start
            yield from path
            ends.append(self.sure)
        self.sure = frozenset.intersection(*ends)

    def _definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> _Steps:
        yield from node.decorator_list
        if isinstance(node, ast.ClassDef):
            yield from [*node.bases, *node.keywords]
            with self._inner_scope() as reads:
                yield from node.body
        else:
            yield from [node.args, node.returns]
            # The code is said to begin at the first `@`, which may be above its decorator.
            lines = (line for line in range(node.lineno, 0, -1) if (node.name, line) in self._code)
            reads = self._body_reads(node.name, next(lines, 0))
        self._bind(node.name)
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
