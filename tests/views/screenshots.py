"""Takes screenshots of a running, a finished and a failed run in both themes.

python -m tests.views.screenshots FOLDER
"""

import sys
import tempfile
from pathlib import Path

import nbformat

from tests.kernel import ROOT
from tests.views import lab

FAILS = """%%xla_spawn --nprocs 8
for step in tqdm(range(40), "train"):
    xla_magic.log(loss=float("nan") if step > 25 else 2 / (step + 1 + rank / 4))
    print(f"\\x1b[32mstep {step}\\x1b[0m of rank {rank}")
    Net()(torch.ones(63 if (rank, step) == (5, 30) else 64))
    xm.rendezvous("step")"""


def main(out):
    example = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    sources = [cell.source for cell in example.cells if cell.cell_type == "code"]
    spawn = next(n for n, source in enumerate(sources) if source.startswith("%%xla_spawn"))
    cells = ["\n".join(sources[:spawn]), sources[spawn], FAILS]
    with tempfile.TemporaryDirectory() as folder, lab.serve(Path(folder)) as server:
        for theme in ("Light", "Dark"):
            with server.open(theme, cells, width=1200, height=3200, scale=1.5) as page:
                lab.command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
                page.wait_for_selector(
                    f'body[data-jp-theme-name="JupyterLab {theme}"]', state="attached"
                )
                page.wait_for_timeout(1500)
                lab.command(page, "notebook:run-all-cells")
                outputs = page.locator(".jp-Cell-outputArea")
                page.locator(".xm-pane", has_text="epoch 11").first.wait_for()
                live = outputs.nth(1)
                live.screenshot(path=f"{out}/running-{theme.lower()}.png")
                page.get_by_text("SpawnError").wait_for()
                for number, name in ((1, "finished"), (2, "failed")):
                    outputs.nth(number).screenshot(path=f"{out}/{name}-{theme.lower()}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
