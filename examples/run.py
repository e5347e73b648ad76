"""Runs an example notebook in a real kernel, and prints what it shows.

python examples/run.py [NAME]
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def main(name: str = "quickstart") -> None:
    notebook = nbformat.read(Path(__file__).with_name(f"{name}.ipynb"), 4)

    def show(cell: nbformat.NotebookNode, **_: object) -> None:
        for output in cell.outputs:
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            print(text.rstrip(), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, on_cell_executed=show)


if __name__ == "__main__":
    main(*sys.argv[1:])
