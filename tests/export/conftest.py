"""Exports and runs scripts in this process, with the ranks of tests/in_process.py."""

import pytest

from tests.in_process import Notebook
from xla_magic.export import command


class Exported:
    def __init__(self, notebook, with_secrets):
        self.path = notebook.folder / "train.py"
        with notebook.entered():
            run = notebook.session.last_run()
            said = command.export(
                notebook.session, run, str(self.path), notebook.namespace, with_secrets=with_secrets
            )
        self.warnings = [line for line in said if line.startswith("Warning")]
        self.notes = " ".join(said)
        self.text = self.path.read_text()
        self.bytes = self.text.encode() + self.path.with_suffix(".inputs").read_bytes()
        print(self.text)

    def run(self):
        """Gives the script's globals."""
        process = Notebook(self.path.parent)
        process.namespace |= {"__file__": str(self.path), "_ih": [self.text]}
        with process.entered():
            exec(compile(self.text, self.path, "exec", dont_inherit=True), process.namespace)
            assert [notice for notice in process.session.last_run().notices if notice.name] == []
        return process.namespace


@pytest.fixture
def export(notebook, monkeypatch):
    """Of the notebook's last run."""
    monkeypatch.setenv("XLA_MAGIC_TAKEOVER", "0")
    return lambda with_secrets=False: Exported(notebook, with_secrets)
