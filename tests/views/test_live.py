import importlib.util
import re

import nbformat
import pytest

from tests.conftest import require, require_xla
from tests.views import lab

pytestmark = pytest.mark.slow

CELL = """%%xla_spawn -n 3 --display {}
import os, time
from tqdm.auto import tqdm
for n in range(60): print(f'rank {{rank}} line {{n}}')
for step in tqdm(range(3), 'train', mininterval=0):
    xla_magic.log(loss=1 / (step + 1))
    print(f'<b>step {{step}} of {{rank}}</b>')
    while not os.path.exists(f'{{GATE}}-{{step}}'): time.sleep(0.02)
1 / (rank - 2)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_xla()
    require(
        lab.CHROMIUM and importlib.util.find_spec("playwright"), "needs Chromium and Playwright"
    )
    with lab.serve(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.mark.parametrize(
    ("front_end", "mode"), [("lab", "auto"), ("notebook", "widget"), ("lab", "html")]
)
def test_bars_advance_a_log_opens_and_a_failure_is_visible(server, front_end, mode):
    name = f"{front_end}-{mode}"
    cells = [f"%load_ext xla_magic\nimport xla_magic\nGATE = '{name}'", CELL.format(mode)]
    with server.open(name, cells, front_end) as page:
        lab.command(page, "notebook:run-all-cells")
        log, bars = page.locator(".xm-pane:visible"), page.locator(".xm-bar")

        def advance(step):
            (server.folder / f"{name}-{step - 1}").touch()
            bars.filter(has_text=f"{step}/3").nth(2).wait_for()
            log.filter(has_text=f"<b>step {step} of 1</b>").wait_for()

        log.filter(has_text="step 0 of 0").wait_for()
        page.locator(".xm-tabs span", has_text="1").click()
        log.filter(has_text="step 0 of 1").wait_for()
        advance(1)
        scroller, line = page.locator(".xm-scroll"), "rank 1 line 7"
        assert scroller.evaluate("e => e.scrollHeight - e.clientHeight - e.scrollTop") < 3
        scroller.evaluate("e => e.scrollTop = 90")
        log.get_by_text(line, exact=True).evaluate("e => getSelection().selectAllChildren(e)")
        place = "e => Math.round(e.getBoundingClientRect().top - e.closest('.xm-scroll').getBoundingClientRect().top)"
        before = log.get_by_text(line, exact=True).evaluate(place)
        advance(2)
        assert scroller.evaluate("e => e.scrollTop") == 90
        assert page.evaluate("`${getSelection()}`") == line
        (server.folder / f"{name}-2").touch()
        page.get_by_text("rank 2 raised ZeroDivisionError at line 9").wait_for()
        page.locator("tr.xm-is-failed", has_text="failed").wait_for()
        assert page.locator(".xm-tabs").count() == 0
        after = page.locator(".xm-card").get_by_text(line, exact=True).evaluate(place)
        assert abs(after - before) < 3 and page.evaluate("`${getSelection()}`") == line
        assert "line 9: ZeroDivisionError" in page.locator("tr.xm-is-failed").inner_text()


def test_a_background_card_stays_and_a_reloaded_or_untrusted_one_reads_well(server):
    cell = CELL.format("auto").replace("1 / (rank - 2)", "")
    cells = [
        "%load_ext xla_magic\nimport xla_magic\nGATE = 'again'",
        cell.replace("-n 3", "-n 2 --background"),
    ]
    with server.open("again", [*cells, cell.replace("GATE}", "GATE}-later")]) as page:
        lab.command(page, "notebook:run-all-cells")
        page.locator(".xm-pane:visible", has_text="step 0 of 0").nth(1).wait_for()
        for step in range(3):
            (server.folder / f"again-{step}").touch()
        page.locator(".xm-card", has_text="Succeeded").wait_for()
        page.locator(".xm-card", has_text="Running 3 ranks").get_by_text("0/3").first.wait_for()
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        saved = nbformat.read(server.folder / "again.ipynb", 4)
        page.reload()
        # The page renders its outputs one by one, so each check waits for its turn.
        live = page.locator(".xm-card:visible", has_text="Snapshot as of")
        live.filter(has_text="%xla_status 2").filter(has_text="0/3").wait_for()
        page.locator(".xm-before-widget").last.wait_for(state="attached")
        broken = page.get_by_text(re.compile("Loading widget|model not found"))
        broken.filter(visible=True).first.wait_for(state="detached")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session?.kernel.interrupt()")
    with server.open("untrusted", saved.cells) as page:
        assert not page.evaluate(
            "jupyterapp.shell.currentWidget.content.model.cells.get(1).trusted"
        )
        assert "image/svg" in page.locator(".xm-plot").first.evaluate(
            "e => getComputedStyle(e).backgroundImage"
        )
