"""%xla_auto and %%xla_local: cells run on kept ranks with no magic of their own.

IPython lets an extension rewrite a cell's tree before it runs. We replace each stretch of Python
with a call that runs its lines on the ranks, and leave `!` commands and most magics in between:

    !pip install timm     get_ipython().system("pip install timm")
    import timm           get_ipython().meta["xla_magic"].auto.run("\\nimport timm")
"""

import ast
import contextlib
import itertools
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from xla_magic.client import session
from xla_magic.errors import UsageError
from xla_magic.ipython.magics import program_of
from xla_magic.options import parsing
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state.code import cell_module, facts
from xla_magic.views import rich, viewers

_MAGICS_OF_RANKS = ("time", "timeit", "prun", "who", "whos")


@magics_class
class AutoMagics(Magics):
    shell: Any
    has_launched = False
    """Whether the latest cell was sent to the ranks."""
    _flags = ""
    """It is empty while the mode is off."""
    _cell = ""
    """The text of the cell that is about to run, if that is for the ranks."""

    def install(self, undo: contextlib.ExitStack) -> None:
        shell = self.shell
        for hooks, hook in (
            (shell.events.callbacks["pre_run_cell"], self._before_cell),
            (shell.events.callbacks["post_execute"], self._forget_cell),
            (shell.input_transformers_cleanup, _without_local_line),
            (shell.ast_transformers, self),
            (shell.Completer.custom_matchers, self._complete),
        ):
            hooks.append(hook)
            undo.callback(hooks.remove, hook)

    @no_var_expand
    @line_magic
    def xla_auto(self, line: str) -> None:
        """Run every later cell on kept ranks, as if it began with %%xla_spawn --keep FLAGS.

        Usage: %xla_auto on [FLAGS], and %xla_auto off. `!` commands, %pip and most other magics
        still run in the kernel, and so does a cell that begins with %%xla_local.
        """
        switch, _, flags = " ".join(parsing.split(line)).partition(" ")  # It drops a comment.
        if switch == "off" and not flags:
            self._flags = ""
            print("Cells run in the kernel. %xla_stop frees any ranks that are kept.")
            return
        if switch != "on":
            raise UsageError("Write %xla_auto on [FLAGS], or %xla_auto off.")
        options = parsing.from_line(f"{flags} --keep", self.shell.user_ns)
        if options.results or options.background:
            raise UsageError(
                "--out, --gather and --background are for one cell. Begin that cell with "
                "%%xla_spawn --keep and the flag."
            )
        if kept := session.current().kept:
            kept.check(options)
        self._flags = f"{flags} --keep"
        print("Cells run on kept ranks until %xla_auto off. %%xla_local runs one in the kernel.")

    @cell_magic
    def xla_local(self, line: str, cell: str) -> None:
        """Run this cell in the kernel, although %xla_auto is on."""
        raise UsageError("%%xla_local takes no flags, and is alone on the first line of a cell.")

    def run(self, cell: str) -> Any:
        self.has_launched = True
        options = parsing.from_line(self._flags, self.shell.user_ns)
        program = program_of(self.shell, cell, has_magic_line=False)
        handle = session.current().submit(program, options)
        if options.display == "auto":
            handle.follow(lambda: viewers.BriefViewer(handle.run))
        else:
            handle.follow(lambda: viewers.choose(handle.run, options.display))
        return rich.last_value(handle.last_expression)

    def visit(self, tree: ast.Module) -> ast.Module:
        """IPython calls this with the tree of each cell, and of the code that a magic runs."""
        cell = self._cell
        self._cell = ""
        if not cell or all(_is_for_kernel(node) for node in tree.body):
            return tree
        if not any(_is_for_kernel(node) for node in tree.body):
            return ast.Module(_launching(cell), [])
        # Unlike IPython's tree, this one has every statement on its line of the cell.
        nodes = facts.parsed(cell_module.to_python(cell)).body
        body: list[ast.stmt] = []
        for is_for_kernel, group in itertools.groupby(nodes, _is_for_kernel):
            statements = list(group)
            body += statements if is_for_kernel else _launching(_text_of(statements, cell))
        return ast.Module(body, [])

    def _before_cell(self, info: Any) -> None:
        """Front ends run code of their own, such as a variable viewer's, with no history."""
        self.has_launched = False
        is_local = info.raw_cell.lstrip().startswith("%%xla_local") or "%xla_auto " in info.raw_cell
        self._cell = info.raw_cell if self._flags and info.store_history and not is_local else ""

    def _forget_cell(self) -> None:
        """A cell with a syntax error has no tree, so `visit` has not taken it."""
        self._cell = ""

    def _complete(self, text: str) -> list[str]:
        kept = session.current().kept
        names = {*GIVEN_NAMES, *kept.sync_state.in_ranks} if kept and self._flags else set()
        return sorted(name for name in names if name.startswith(text))


def _without_local_line(lines: list[str]) -> list[str]:
    """Make it a comment, so that the rest runs exactly as an ordinary cell does."""
    if not lines or lines[0].strip() != "%%xla_local":
        return lines
    has_other_magic = "".join(lines[1:2]).startswith("%%")
    return lines[1:] if has_other_magic else [f"# {lines[0]}", *lines[1:]]


def _is_for_kernel(node: ast.stmt) -> bool:
    match getattr(node, "value", None):
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), [first, *_]):
            return "magic" not in method or getattr(first, "value", "") not in _MAGICS_OF_RANKS
    return False


def _text_of(statements: list[ast.stmt], cell: str) -> str:
    """Cut their lines from the cell. Blank lines before them keep their numbers right."""
    decorators = getattr(statements[0], "decorator_list", [])
    skipped = min(node.lineno for node in [statements[0], *decorators]) - 1
    return "\n" * skipped + "\n".join(cell.split("\n")[skipped : statements[-1].end_lineno])


def _launching(text: str) -> list[ast.stmt]:
    return ast.parse(f"get_ipython().meta['xla_magic'].auto.run({text!r})").body
