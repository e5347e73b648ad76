"""Exports and runs scripts in this process, with the ranks of tests/serialization/round_trip.py."""

import os
import sys
from pathlib import Path

import pytest

import xla_magic
from tests.serialization.conftest import folder, notebook  # noqa: F401
from tests.serialization.round_trip import Notebook
from xla_magic.client import description
from xla_magic.client.program import Program
from xla_magic.export import side_file
from xla_magic.export.script import Launched, Paths, Script
from xla_magic.options import parsing
from xla_magic.patches import import_hook
from xla_magic.serialization.pickle_buffers import PickleBuffers


class Exported:
    def __init__(self, source, monkeypatch, with_secrets):
        self._folder, self._monkeypatch = source.folder, monkeypatch
        self.paths = Paths(Path(source.folder, "train.py"))
        launches = [own for own in source.launches if own[1].keep] or source.launches[-1:]
        cells = [
            Launched(text, 0, description.flags(options), PickleBuffers.within(data))
            for text, options, data in launches
        ]
        with source.entered():
            script = Script(source.namespace, source.imports, self.paths, with_secrets)
            self.text, self.notes = script.text("1", cells, {}), " ".join(script.notes())
        self.warnings = script.warnings
        self.paths.script.write_text(self.text)
        with self.paths.side_file.open("wb") as file:
            script.body.side_file.write(file)
        self.bytes = self.text.encode() + self.paths.side_file.read_bytes()
        print(self.text)

    def run(self):
        """Gives the script's globals."""
        process = Notebook(self._folder)
        process.namespace |= {"__file__": str(self.paths.script), "_ih": [self.text]}

        def spawn(function, args=(), **options):
            program = Program(process.namespace, call=(function, tuple(args)))
            assert process.launch(program, parsing.from_arguments(options)) == []
            sys.modules.update(process.modules)

        with self._monkeypatch.context() as patch, process.entered():
            patch.setattr(xla_magic, "spawn", spawn)
            patch.setattr(side_file.session, "current", lambda: process)
            patch.setitem(os.environ, "XLA_MAGIC_TAKEOVER", "0")
            patch.setattr(import_hook._watcher(), "contexts", {})
            process.imports.log.start()
            try:
                exec(
                    compile(self.text, self.paths.script, "exec", dont_inherit=True),
                    process.namespace,
                )
            finally:
                process.imports.log.close()
        return process.namespace


@pytest.fixture
def export(notebook, monkeypatch):  # noqa: F811
    """Of the notebook's kept cells, or else of its last spawned one."""
    return lambda with_secrets=False: Exported(notebook, monkeypatch, with_secrets)
