"""A notebook and its ranks in this one process: the real packing, with no device and no launch."""

import ast
import contextlib
import sys

from xla_magic import origins
from xla_magic.client import packing
from xla_magic.client.kept import KeptRanks
from xla_magic.client.program import Program
from xla_magic.client.results import ResultLoader
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.rank_status import RankStatus
from xla_magic.options import parsing
from xla_magic.protocol.ranks import Finished, Idle
from xla_magic.serialization import cell_module, results
from xla_magic.serialization.arrival import Arrival
from xla_magic.serialization.modules.library_changes import LibraryScanner
from xla_magic.serialization.modules.sending import Imports
from xla_magic.serialization.pickle_buffers import PickleBuffers
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.unpickling import Definitions, UnpickleContext
from xla_magic.serialization.writes import Watcher


def as_bytes(buffers):
    return bytearray(b"".join(buffers.pieces()))


class Process:
    """A namespace, and the modules from one folder that only it has imported."""

    def __init__(self, folder, **given):
        self.folder, self.modules = str(folder), {}
        self.namespace = {"__name__": "__main__", **given}

    @contextlib.contextmanager
    def entered(self):
        sys.modules.update(self.modules)
        try:
            yield
        finally:
            own = origins.users_modules().items()
            names = [name for name, module in own if module.__file__.startswith(self.folder)]
            self.modules = {name: sys.modules.pop(name) for name in names}

    def run(self, code):
        with self.entered():
            exec(compile(code, "<cell>", "exec", dont_inherit=True), self.namespace)

    def value(self, expression):
        with self.entered():
            return eval(expression, self.namespace)


class Rank(Process):
    def __init__(self, folder, rank, world_size):
        super().__init__(folder, rank=rank, world_size=world_size)
        self.context = UnpickleContext(self.namespace, rank=rank, world_size=world_size)

    def job(self, payload, source, options, warnings):
        with self.entered():
            arrival = Arrival(self.context).load(PickleBuffers.within(payload))
            warnings += arrival.warnings
            before = dict(self.namespace)
            try:
                exec(compile(source, "<rank>", "exec", dont_inherit=True), self.namespace)
                if function := arrival.payload.function:
                    function(self.context.rank, *arrival.payload.args)
            finally:
                while self.context.waiting:
                    self.context.waiting.pop()()
            buffers, unsent = results.pack(
                options.results, self.context, "run", with_identities=True
            )
        assert not unsent, unsent
        rebound = [n for n, value in self.namespace.items() if before.get(n, self) is not value]
        idle = Idle(rebound, [], list(self.modules))
        return RankStatus(
            self.context.rank, finished=Finished({}), idle=idle, results=as_bytes(buffers)
        )


class _NoLibraries(LibraryScanner):
    """The ranks share this process's libraries, so there is nothing to repeat in them."""

    def find(self, words, values):
        return {}


class Notebook(Process):
    def __init__(self, folder):
        super().__init__(folder, _ih=[""])
        self.imports, self.kept, self.ranks = Imports(), None, []
        self.launches = []
        self.imports.libraries = _NoLibraries()

    def run(self, code):
        """Gives the warnings."""
        if code.startswith("%%xla_spawn"):
            return self._spawn(*code.removeprefix("%%xla_spawn").split("\n", 1))
        self.namespace["_ih"].append(code)
        self.imports.log.start()
        with self.entered(), contextlib.closing(self.imports.log):
            for node in ast.parse(code).body:
                self._execute(compile(ast.Module([node], []), "<cell>", "exec", dont_inherit=True))
        return []

    def _execute(self, statement):
        if not self.kept:
            exec(statement, self.namespace)
            return
        state = self.kept.sync_state
        watcher = Watcher(self.namespace, lambda: state.writes, state.is_tracked)
        with watcher.watching(statement):
            exec(statement, self.namespace)
        watcher.note_the_rest()

    def _spawn(self, line, body):
        options = parsing.from_line(line, self.namespace)
        return self.launch(Program(self.namespace, cell_module.generate(body)), options)

    def launch(self, program, options):
        source = program.cell.source if program.cell else ""
        size = options.nprocs or 1
        ranks = [Rank(self.folder, rank, size) for rank in range(size)]
        if options.keep and not self.kept:
            self.kept, self.ranks = KeptRanks(options, None, SyncState(self.namespace), {}), ranks
            self.kept.sync_state.writes.is_complete = True
        kept = self.kept if options.keep else None
        state = kept and kept.sync_state
        with self.entered():
            packed = packing.pack(program, options, self.imports, state)
        self.launches.append((source, options, as_bytes(packed.buffers)))
        if kept:
            kept.note_launch(program, options, packed)
        definitions = state.definitions if kept else Definitions()
        for token, definition in packed.definitions.items():
            definitions.add(token, definition)
        statuses = [
            rank.job(as_bytes(packed.buffers), source, options, packed.warnings)
            for rank in (self.ranks if kept else ranks)
        ]
        home = UnpickleContext(self.namespace, definitions)
        loader = ResultLoader(options.out, options.gather, home, has_items=False)
        with self.entered():
            outcome = loader.receive(Outcome(statuses=statuses), -1)
            assert not outcome.cause, outcome.report
            if kept:
                kept.note_end(outcome, was_followed=True)
            loader.deliver(packed.originals)
            if kept:
                state.returned(options.out, options.gather, loader.merged)
        return packed.warnings
