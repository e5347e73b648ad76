"""Takes screenshots of every kind of card, in both themes, at 1280 and at 400 px.

python -m tests.views.screenshots FOLDER [SCENE ...]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import nbformat

from tests.kernel import ROOT
from tests.views import lab

SETUP = """
import math, os, time
def hold(name):
    print("holding")
    while not os.path.exists(name): time.sleep(0.1)"""
HELD = """
    if epoch == 11:
        while not os.path.exists("quickstart"): time.sleep(0.1)"""
FAILS = """%%xla_spawn --nprocs 4
for step in tqdm(range(40), "train"):
    xla_magic.log(loss=float("nan") if step > 25 else 2 / (step + 1 + rank / 4))
    print(f"\\x1b[32mstep {step}\\x1b[0m of rank {rank}")
    Net()(torch.ones(63 if (rank, step) == (2, 30) else 64))
    xm.rendezvous("step")"""
SWEEP = """%%xla_spawn --nprocs {ranks} --each fold=range(4) --out accuracy --name {name} {flags}
for epoch in tqdm(range(6), "epoch", mininterval=0):
    for batch in tqdm(range(20), "train", leave=False, mininterval=0):
        xla_magic.log(loss={scale} * math.exp(-(epoch + batch / 20) / 2) + fold / 30)
        time.sleep(0.003)
        if (epoch, batch) == (3 + fold % 2, 9) and fold >= 2: hold("{name}")
    xla_magic.log(epoch=epoch, val_loss={scale} / (epoch + 1.5) + fold / 20)
    print(f"fold {{fold}}, epoch {{epoch}}")
accuracy = 1 - {scale} / 10 - fold / 70"""
RESUMED = """%%xla_spawn --nprocs 2 --each fold=range(5) --out accuracy --name resumed {flags}
for epoch in tqdm(range(6), "epoch"):
    xla_magic.log(epoch=epoch, val_loss=1 / (epoch + 1.5) + fold / 20)
print(f"fold {{fold}} on rank {{rank}}")
if fold == 3 and rank == 0 and not os.path.exists("mended"):
    open("mended", "w").close()
    raise RuntimeError("fold 3 fails once")
accuracy = 0.5 + fold / 10"""
SCENES = {
    "failed": (FAILS, ""),
    "each": (SWEEP.format(ranks=2, name="each", flags="", scale=2), "holding"),
    "parallel": (SWEEP.format(ranks=1, name="parallel", flags="--parallel", scale=1), "holding"),
    "broken-off": (RESUMED.format(flags=""), ""),
    "resumed": (RESUMED.format(flags="--resume"), ""),
    "stopped": ("%%xla_spawn -n 2\nfor step in tqdm(range(9)): hold('never')", "holding"),
    "debug": (FAILS.replace("\n", " --debug\n", 1), "(Pdb)"),
    "runs": ("%xla_runs", ""),
    "compare": ("%xla_compare each parallel", ""),
}
"""Each scene's cell, and the text at which it is also pictured while it runs."""


def picture(page, output, path):
    for theme, width in itertools.product(("Light", "Dark"), (1280, 400)):
        lab.set_theme(page, theme)
        page.set_viewport_size({"width": width, "height": 2000})
        output.scroll_into_view_if_needed()
        page.wait_for_timeout(700)
        output.screenshot(path=f"{path}-{theme.lower()}-{width}.png")


def main(out, *names):
    example = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    sources = [cell.source for cell in example.cells if cell.cell_type == "code"]
    spawn = next(n for n, source in enumerate(sources) if source.startswith("%%xla_spawn"))
    scenes = {"quickstart": (sources[spawn] + HELD, "epoch 11:"), **SCENES}
    scenes = {name: scenes[name] for name in names or scenes}
    cells = ["\n".join(sources[:spawn]) + SETUP, *(cell for cell, _ in scenes.values())]
    with (
        tempfile.TemporaryDirectory() as folder,
        lab.serve(Path(folder)) as server,
        server.open("cards", cells, scale=1.5) as page,
    ):
        lab.run_cell(page, 0)
        for number, (name, (_, midway)) in enumerate(scenes.items(), 1):
            output = page.locator(".jp-Cell-outputArea").nth(number)
            lab.run_cell(page, number)
            if midway:
                output.filter(has_text=midway).wait_for()
                page.wait_for_timeout(1500)
                picture(page, output, f"{out}/{name}-live")
                (server.folder / name).touch()
            if name == "stopped":
                lab.command(page, "notebook:interrupt-kernel")
            if name == "debug":
                output.locator("input").fill("q")
                output.locator("input").press("Enter")
            lab.wait_for_cell(page, number)
            picture(page, output, f"{out}/{name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
