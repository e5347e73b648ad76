"""What can be seen to be wrong with a run before it starts: warnings, and refusals."""

import ast
import builtins
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xla_magic import phrases, settings
from xla_magic.checks import mistakes
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state.code.facts import cell_texts
from xla_magic.state.code.program import Program
from xla_magic.state.kept import SyncState
from xla_magic.state.planning import PackedVariables

_DEVICE = re.compile(r"(cpu|cuda|mps|xla|tpu|xpu)(:\d+)?|-?\d+|None")
_UNPICKLABLE = {
    "Lock": "a lock",
    "RLock": "a lock",
    "Thread": "a thread",
    "Pool": "a pool of processes",
    "ThreadPoolExecutor": "a pool of threads",
    "Popen": "a process",
    "socket": "a socket",
    "SummaryWriter": "a writer with a thread",
    "Checkpoint": "a Checkpoint",
}
_HOMES = ("threading", "_thread", "multiprocessing", "subprocess", "socket", "concurrent")
"""A name means one of the above only if it comes from one of these, from torch or from us."""
_ON_RANK_ALONE = re.compile(r"(?=.*rank)(\b(not|rank|\d+)\b|[<>=! ])+")
"""A condition that only compares `rank` with whole numbers, so that it is safe to run."""
_ALWAYS_THERE = ("display", "get_ipython")


def check_inputs(program: Program, options: Options, env: Mapping[str, str]) -> None:
    if options.detach and (options.results or program.call) and not settings.STORE_RESULTS.get(env):
        raise UsageError(
            f"A detached run returns its results through its folder, but "
            f"{settings.STORE_RESULTS.name} is 0. Unset that, or save them in the cell and drop "
            "--out and --gather."
        )
    for tracker in options.track:
        if not importlib.util.find_spec(tracker):
            raise UsageError(f"--track {tracker} needs that package. Run: %pip install {tracker}")
    if options.each:
        for path in options.each.names:
            if "." in path:
                _check_attribute(path, program.namespace)
    for name in options.in_:
        if name not in program.namespace:
            known = phrases.suggestion(name, program.namespace)
            raise UsageError(f"--in {name}: the notebook has no such variable.{known}")


def _check_attribute(path: str, namespace: Mapping[str, Any]) -> None:
    """Refuse a misspelt path such as CFG.lr, which --each would set and nothing would read."""
    owner: Any = namespace
    for name in path.split("."):
        is_entry = isinstance(owner, Mapping) and name in owner
        if not is_entry and (owner is namespace or not hasattr(owner, name)):
            known = owner if isinstance(owner, Mapping) else dir(owner)
            near = phrases.suggestion(name, map(str, known))
            raise UsageError(f"--each {path}: the notebook has no `{name}` there.{near}")
        owner = owner[name] if is_entry else getattr(owner, name)


class PackedLaunch:
    """The checks that need to know what is sent. `kept` is there if the ranks are kept."""

    def __init__(
        self, program: Program, options: Options, packed: PackedVariables, kept: SyncState | None
    ) -> None:
        self._program = program
        self._options = options
        self._packed = packed
        self._in_ranks = {*options.given_names, *packed.helper_writes}
        """The names that the ranks may have, besides the notebook's and the cell's."""
        if kept:
            self._in_ranks.update(kept.in_ranks)

    def check(self, world_size: int) -> Iterator[Notice]:
        """Refuse a result that cannot exist, and give the warnings."""
        program = self._program
        tree = program.cell.tree if program.cell and not program.names.dynamic else None
        if tree and not {"globals", "exec"} & self._packed.helper_reads:
            self._check_results()
            yield from self._undefined_names(tree)
        if tree and self._packed.helper_writes.isdisjoint(self._options.results):
            yield from self._lost_results(tree, self._options.ranks or range(world_size))
        if not self._options.data_parallel:  # With that, the cell gets the notebook's own.
            yield from self._hidden_names()
        if torch := sys.modules.get("torch"):
            sent = {name: program.namespace[name] for name in self._packed.sizes}
            yield from self._in_shared_memory(torch, sent)
            if not (self._options.keep or self._options.each):
                yield from self._schedulers_left_behind(torch, sent)

    def _check_results(self) -> None:
        binds = self._program.names.binds
        settable = {*binds, *self._packed.sizes, *self._in_ranks}
        for name in self._options.results:
            flag = "--out" if name in self._options.out else "--gather"
            value = self._program.namespace.get(name)
            if name not in binds and isinstance(value, type) and value.__module__ == "__main__":
                raise UsageError(
                    f"{flag} {name}: the notebook's classes stay untouched, so nothing would come "
                    f"back. Return what you need in a variable, such as `lr = {name}.lr`."
                )
            if name not in settable:
                hint = phrases.suggestion(name, settable)
                raise UsageError(f"{flag} {name}: the cell never sets `{name}`.{hint}")

    def _undefined_names(self, tree: ast.Module) -> Iterator[Notice]:
        """Warn of the first three names that nothing defines."""
        names = self._program.names
        known = {*self._program.namespace, *names.binds, *self._in_ranks, *_ALWAYS_THERE}
        known.update(vars(builtins))
        missing = {name for name in names.reads.keys() - known if not name.startswith("__")}
        if not missing or "NameError" in {*names.reads, *names.deferred}:
            return
        lines: dict[str, int] = {}
        for node in _evaluated(tree):
            if isinstance(node, ast.Name) and node.id in missing:
                lines[node.id] = min(node.lineno, lines.get(node.id, node.lineno))
        for name in sorted(lines, key=lines.__getitem__)[:3]:
            near = phrases.suggestion(name, known)
            yield mistakes.UNDEFINED_NAME.warning(name=name, line=lines[name], suggestion=near)

    def _lost_results(self, tree: ast.Module, ranks: Sequence[int]) -> Iterator[Notice]:
        options = self._options
        names = self._program.names
        asked = [("--out", name, ranks[:1]) for name in options.out]
        asked += [("--gather", name, ranks) for name in options.gather]
        for flag, name, senders in asked:
            is_inherited = options.keep or name in names.reads or name in options.in_
            without = []
            if not is_inherited and "rank" not in names.binds and _sets(tree, name):
                without = [rank for rank in senders if _is_skipped(tree, name, rank)]
            if without:
                unset = phrases.ranks(without)
                yield mistakes.RESULT_NOT_SET.warning(flag=flag, name=name, ranks=unset)
            elif warning := _check_last_statement(tree, flag, name, self._program.namespace):
                yield warning

    def _hidden_names(self) -> Iterator[Notice]:
        """Warn of each variable that the cell reads, and that a name such as `rank` hides."""
        namespace = self._program.namespace
        flagged = (*self._options.in_, *self._options.skip)
        for name in GIVEN_NAMES:
            is_hidden = name in self._packed.wanted and name in namespace and name not in flagged
            # The rank's device is meant to take the place of the one that a notebook has chosen.
            if is_hidden and not (name == "device" and _DEVICE.fullmatch(str(namespace[name]))):
                yield mistakes.HIDDEN_NAME.warning(name=name)

    def _in_shared_memory(self, torch: Any, sent: dict[str, Any]) -> Iterator[Notice]:
        """Warn of tensors that the user has put into shared memory for the ranks to write to."""
        program = self._program
        if not any("share_memory_" in text for text in cell_texts(program.namespace)):
            return  # A loader's batch is in shared memory too, and is harmless.
        if program.call:
            sent = sent | {f"args[{number}]": value for number, value in enumerate(program.call[1])}
        for name, value in sent.items():
            is_dense = (
                type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
            )
            if is_dense and value.is_shared() and name not in self._options.results:
                yield mistakes.LOST_SHARED_MEMORY.warning(name=name)

    def _schedulers_left_behind(self, torch: Any, sent: dict[str, Any]) -> Iterator[Notice]:
        """Warn of each scheduler that the cell may step, and whose optimizer returns without it."""
        for name in sorted(sent.keys() - {*self._options.results}):
            is_scheduler = issubclass(type(sent[name]), torch.optim.lr_scheduler.LRScheduler)
            if is_scheduler and id(sent[name]) not in self._packed.originals.nodes:
                for out in self._options.out:
                    if sent.get(out) is sent[name].optimizer:
                        yield mistakes.SCHEDULER_NOT_RETURNED.warning(optimizer=out, name=name)


def _evaluated(tree: ast.AST) -> Iterator[ast.AST]:
    """Give all nodes but annotations, which may never be evaluated."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        hints = getattr(node, "annotation", None), getattr(node, "returns", None)
        waiting += [child for child in ast.iter_child_nodes(node) if child not in hints]


def _sets(node: ast.AST, name: str) -> bool:
    """Say whether anything within the node may bind the name."""
    return any(
        (isinstance(inner, ast.Name) and inner.id == name and isinstance(inner.ctx, ast.Store))
        or name in (getattr(inner, "name", None), getattr(inner, "asname", None))
        or (isinstance(inner, ast.Global) and name in inner.names)
        for inner in ast.walk(node)
    )


def _is_skipped(tree: ast.Module, name: str, rank: int) -> bool:
    """Say whether the name is set only in branches on `rank` that this rank does not take."""
    waiting = list(tree.body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and _ON_RANK_ALONE.fullmatch(ast.unparse(node.test)):
            is_taken = eval(ast.unparse(node.test), {"rank": rank})
            waiting += node.body if is_taken else node.orelse
        elif _sets(node, name):
            return False
    return True


def _check_last_statement(
    tree: ast.Module, flag: str, name: str, namespace: Mapping[str, Any]
) -> Notice | None:
    """Warn if the cell's last word on a result deletes it, or makes it impossible to pickle."""
    if any(isinstance(node, ast.Global) and name in node.names for node in ast.walk(tree)):
        return None
    for node in reversed(tree.body):
        values = {"flag": flag, "name": name, "line": node.lineno}
        match node:
            case ast.Delete(targets) if name in [getattr(target, "id", "") for target in targets]:
                return mistakes.RESULT_DELETED.warning(**values)
            case ast.Assign([ast.Name(target)], value) if target == name:
                what = _unpicklable(value, namespace)
                return mistakes.RESULT_UNPICKLABLE.warning(what=what, **values) if what else None
        if _sets(node, name):
            break
    return None


def _unpicklable(value: ast.expr, namespace: Mapping[str, Any]) -> str:
    """Say what the expression makes, such as "a lock", if that is known not to pickle."""
    match value:
        case ast.GeneratorExp():
            return "a generator"
        case ast.Call(ast.Name("open"), [_, ast.Constant(str(mode)), *_]) if mode[:1] in ("w", "a"):
            return "" if "+" in mode else "an open file"
        case ast.Call(ast.Name(called)) if inspect.isgeneratorfunction(namespace.get(called)):
            return "a generator"
        case ast.Call(ast.Attribute(ast.Name(home), called)):
            pass
        case ast.Call(ast.Name(called)):
            home = str(getattr(namespace.get(called), "__module__", ""))
        case _:
            return ""
    is_known = home.partition(".")[0] in (*_HOMES, "torch", "xla_magic")
    return _UNPICKLABLE.get(called, "") if is_known else ""
