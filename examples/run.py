"""Runs an example notebook in a real kernel, and prints what it shows.

python examples/run.py [NAME or PATH]
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from jupyter_client.manager import AsyncKernelManager


def main(name: str = "quickstart") -> None:
    notebook = nbformat.read((Path(__file__).parent / name).with_suffix(".ipynb"), 4)

    def show(cell: nbformat.NotebookNode, **_: object) -> None:
        """What the cell printed, and then its summary."""
        for output in sorted(cell.outputs, key=lambda own: own.output_type != "stream"):
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            print(text.rstrip(), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        client = nbclient.NotebookClient(notebook, kernel, on_cell_executed=show)
        client.execute(cwd=folder, cleanup_kc=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
