"""A notebook and its ranks in this one process: the real packing, with no device and no launch."""

from xla_magic.client import packing, results
from xla_magic.client.program import Program
from xla_magic.options import parsing
from xla_magic.serialization import cell_module, variables
from xla_magic.serialization import results as packed_results
from xla_magic.serialization.pickle_buffers import PickleBuffers
from xla_magic.serialization.unpickling import UnpickleContext


def as_bytes(buffers):
    return bytearray(b"".join(buffers.pieces()))


class Notebook:
    def __init__(self):
        self.namespace = {"__name__": "__main__"}

    def run(self, code):
        if code.startswith("%%xla_spawn"):
            self._spawn(*code.removeprefix("%%xla_spawn").split("\n", 1))
        else:
            exec(compile(code, "<cell>", "exec", dont_inherit=True), self.namespace)

    def value(self, expression):
        return eval(expression, self.namespace)

    def _spawn(self, line, body):
        options = parsing.from_line(line, self.namespace)
        program = Program(self.namespace, cell_module.generate(body))
        packed = packing.pack(program, options)
        home = UnpickleContext(self.namespace)
        for token, definition in packed.definitions.items():
            home.definitions.add(token, definition)
        by_rank = []
        for rank in range(options.nprocs or 1):
            given = {"__name__": "__main__", "rank": rank, "world_size": options.nprocs or 1}
            there = UnpickleContext(given, rank=rank, world_size=given["world_size"])
            variables.unpack(PickleBuffers.within(as_bytes(packed.buffers)), there)
            exec(compile(program.cell.source, "<rank>", "exec", dont_inherit=True), given)
            buffers, unsent = packed_results.pack(options.results, there, "run")
            values, unloaded = packed_results.unpack(as_bytes(buffers), home)
            assert not unsent | unloaded, unsent | unloaded
            by_rank.append(values)
        values = {name: by_rank[0][name] for name in options.out}
        values |= {name: [own[name] for own in by_rank] for name in options.gather}
        originals = {name: self.namespace[name] for name in options.out if name in packed.sizes}
        results.deliver(self.namespace, values, originals, None)
