import importlib.util
import re

import nbformat
import pytest

from tests.conftest import require, require_xla
from tests.views import lab
from tests.views.test_dashboard import running
from tests.views.test_logs import folds
from xla_magic.protocol.events import Bar, Output, Pulse, RankChanged, RankState, RunEnded, RunState
from xla_magic.views import live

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


def heading(page):
    return page.locator(".xm-tabs:visible > :first-child").first.inner_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_xla()
    require(
        lab.CHROMIUM and importlib.util.find_spec("playwright"), "needs Chromium and Playwright"
    )
    with lab.serve(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.mark.parametrize(("front_end", "modes"), [("lab", "auto html"), ("notebook", "widget")])
def test_bars_advance_a_log_opens_and_a_failure_is_visible(server, front_end, modes):
    cells = []
    for mode in modes.split():
        setup = f"%load_ext xla_magic\nimport xla_magic\nGATE = '{front_end}-{mode}'"
        cells += [setup, CELL.format(mode)]
    with server.open(front_end, cells, front_end) as page:
        for number, mode in enumerate(modes.split()):
            lab.command(page, "notebook:clear-all-cell-outputs")
            lab.run_cell(page, 2 * number)
            lab.run_cell(page, 2 * number + 1)
            follow_a_failing_run(server, page, f"{front_end}-{mode}")
            lab.wait_for_cell(page, 2 * number + 1)


def follow_a_failing_run(server, page, name):
    log = page.locator(".xm-pane:visible")
    bars = page.locator(".xm-bar")

    def advance(step):
        (server.folder / f"{name}-{step - 1}").touch()
        bars.filter(has_text=f"{step}/3").nth(2).wait_for()
        log.filter(has_text=f"<b>step {step} of 1</b>").wait_for()

    log.filter(has_text="step 0 of 0").wait_for()
    page.get_by_role("tab", name="Merged").click()
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    log.filter(has_text="step 0 of 1").wait_for()
    advance(1)
    scroller = page.locator(".xm-scroll")
    line = "rank 1 line 7"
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
    page.locator(".xm-box").wait_for(state="detached")
    assert heading(page) == "Log of rank 1"
    after = log.get_by_text(line, exact=True).evaluate(place)
    assert abs(after - before) < 3 and page.evaluate("`${getSelection()}`") == line
    failure = page.locator(".xm-notice.xm-is-failed").inner_text()
    assert failure == "Rank 2 failed line 9: ZeroDivisionError: division by zero"


def test_a_reloaded_card_is_live_again_and_an_untrusted_one_is_a_snapshot(server):
    cell = CELL.format("auto").replace("1 / (rank - 2)", "")
    cells = [
        "%load_ext xla_magic\nimport xla_magic\nGATE = 'again'",
        cell.replace("-n 3", "-n 2 --background"),
    ]
    with server.open("again", [*cells, cell.replace("GATE}", "GATE}-later")]) as page:
        lab.command(page, "notebook:run-all-cells")
        page.locator(".xm-pane:visible", has_text="step 0 of 0").nth(1).wait_for()
        assert page.get_by_role("button", name="Stop works when no cell is running").is_disabled()
        for step in range(3):
            (server.folder / f"again-{step}").touch()
        page.locator(".xm-card", has_text="Succeeded").wait_for()
        page.locator(".xm-card", has_text="Running 3 ranks").get_by_text("0/3").first.wait_for()
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        saved = nbformat.read(server.folder / "again.ipynb", 4)
        page.reload()
        # The page renders its outputs one by one, so each check waits for its turn.
        page.locator(".xm-card").first.get_by_role("tab", name="1").click()
        assert heading(page) == "Log of rank 1"
        assert "step 2 of 1" in page.locator(".xm-pane:visible").first.inner_text()
        (server.folder / "again-later-0").touch()
        page.locator(".xm-fresh", has_text="1/3").wait_for()
        page.locator(".xm-pane:visible", has_text="step 1 of 0").wait_for()
        broken = page.get_by_text(re.compile("Loading widget|model not found"))
        assert not broken.filter(visible=True).count()
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session?.kernel"
        page.wait_for_function(f"Boolean({kernel})")
        page.evaluate(f"{kernel}.interrupt()")
        page.locator(".xm-card", has_text="Stopped 3 ranks").wait_for()
        lab.wait_until_idle(page)
    with server.open("untrusted", saved.cells) as page:
        assert not page.evaluate(
            "jupyterapp.shell.currentWidget.content.model.cells.get(1).trusted"
        )
        snapshot = page.locator(".xm-card", has_text="Snapshot as of").inner_text()
        assert "Was running" in snapshot and "python -m xla_magic status 2" in snapshot
        assert "Running" not in snapshot and " left" not in snapshot
        assert "step 2 of 1" in page.locator(".xm-card").first.inner_text()
        assert "image/svg" in page.locator(".xm-plot").first.evaluate(
            "e => getComputedStyle(e).backgroundImage"
        )


@pytest.fixture
def page(server, monkeypatch):
    """A bare page that shows whatever a viewer in this process displays."""
    page = server.blank_page()
    show = """([id, html]) => {
        const output = document.getElementById(id) ?? document.body.appendChild(document.createElement("div"));
        Object.assign(output, {id, innerHTML: html});
    }"""

    def display(bundle, key, *, update=False):
        if "text/html" in bundle:
            page.evaluate(show, [key, bundle["text/html"]])
        else:
            page.add_script_tag(content=bundle["application/javascript"])

    monkeypatch.setattr(live, "_display", display)
    monkeypatch.setattr(live.LiveViewer, "refresh", lambda viewer: viewer._draw())
    yield page
    page.close()


def test_a_reader_keeps_their_lines_when_the_log_rolls_over_and_when_the_run_ends(page):
    run = running(2)
    viewer = live.LiveViewer(run)

    def write(numbers):
        run.apply(1, 0, Output(b"".join(b"line %d\n" % number for number in numbers)))
        viewer.refresh()

    write(range(500))
    line = page.locator(".xm-pane:visible").get_by_text("line 100", exact=True)
    line.evaluate("e => { e.scrollIntoView(); return new Promise(requestAnimationFrame) }")
    place = line.bounding_box()
    write(range(500, 650))
    write(range(650, 5000))
    assert line.bounding_box() == place
    lines = page.locator(".xm-pane:visible").inner_text().splitlines()
    gap = lines.index("line 649") + 1
    assert lines[gap - 550 : gap] == [f"line {number}" for number in range(100, 650)]
    assert "left out" in lines[gap] and lines[-1] == "line 4999"
    run.apply(2, 1, RankChanged(RankState.FAILED, error="Error"))
    run.apply(2, None, RunEnded(RunState.FAILED))
    viewer.close()
    assert heading(page) == "Log of rank 0"
    assert (
        line.evaluate(
            "e => e.getBoundingClientRect().top - e.closest('.xm-scroll').getBoundingClientRect().top"
        )
        < 20
    )


def test_each_tab_of_a_sweep_has_its_own_heading_before_and_after_the_end(page):
    run = folds()
    viewer = live.LiveViewer(run)
    viewer.refresh()
    page.get_by_role("tab", name="fold=1").click()
    run.apply(2, None, RunEnded(RunState.STOPPED))
    viewer.close()
    seen = []
    for _ in range(4):
        seen.append((heading(page), page.locator(".xm-pane:visible").inner_text()))
        page.keyboard.press("ArrowRight")
    assert seen == [
        ("Log of fold=1", "[0] fold 1 on rank 0\n[1] fold 1 on rank 1"),
        ("Log of fold=2", "[0] fold 2 on rank 0\n[1] fold 2 on rank 1"),
        ("Log of fold=2, rank 0", "fold 2 on rank 0"),
        ("Log of fold=2, rank 1", "fold 2 on rank 1"),
    ]


def test_inner_bars_move_nothing_and_a_card_without_frames_turns_into_a_snapshot(page):
    page.clock.install()
    run = running(2)
    viewer = live.LiveViewer(run)
    boxes = []
    for inner in ([Bar("batch", 3, 40, 9.0)], []):
        run.apply(0, 0, Pulse([Bar("epoch", 1, 5, 0.1), *inner], memory=1))
        viewer.refresh()
        boxes.append([page.get_by_text(text).first.bounding_box() for text in ("Memory", "Merged")])
    assert boxes[0] == boxes[1]
    card = page.locator(".xm-card")
    assert "Running" in card.inner_text() and "40.0 s left" in card.inner_text()
    assert "Snapshot" not in card.inner_text()
    page.clock.fast_forward(9000)
    assert "Was running" in card.inner_text() and "Snapshot as of" in card.inner_text()
    assert "Running" not in card.inner_text() and "s left" not in card.inner_text()
