import json
import queue
import types

import pytest
from IPython.core.events import EventManager, available_events

from tests.cells import RANKS
from tests.kernel import WIDGET
from tests.store.test_folder import record
from tests.views.test_dashboard import running
from xla_magic.protocol.events import AttemptBegan, Output, RankChanged, RankState, Shown, Unstored
from xla_magic.views import live, rich, viewers

MODES = ["widget", "html", "text", "none"]


@pytest.mark.parametrize("mode", MODES)
def test_a_flood_is_whole_in_the_logs_and_small_in_the_notebook(kernel, mode):
    cell = kernel.run(
        f"%%xla_spawn -n 8 --display {mode}\nfor n in range(20_000): print(rank, n, '<é>' * 9)"
    )
    assert kernel.value(f"[item.output.count('\\n') for item in {RANKS}]") == [20_000] * 8
    assert len(json.dumps([cell.outputs, cell.printed])) < 1_000_000
    assert len(cell.messages) < 40 + 20 * cell.seconds
    assert mode == "none" or "All of it is in .xla_magic/runs/" in cell.text
    assert mode == "none" or "7 19999" in cell.text


def test_one_endless_line_is_not_held_in_the_kernel(kernel):
    cell = kernel.run("%%xla_spawn -n 1\nprint('x' * 10**8)")
    assert kernel.value(f"{RANKS}[0].log.stat().st_size, len({RANKS}[0].screen.lines[0].text)") == (
        10**8 + 1,
        2001,
    )
    assert "All of it is in" in cell.html


@pytest.mark.parametrize("mode", ["widget", "html"])
@pytest.mark.stacks
def test_a_finished_run_leaves_static_html_and_text_in_which_markup_is_harmless(kernel, mode):
    cell = kernel.run(
        f"%%xla_spawn -n 2 --display {mode}\nimport os, time\nfrom tqdm import tqdm\nevil = '<script>$x$'\n"
        "print(evil); os.write(1, b'\\xff\\x00\\n'); xla_magic.log(**{evil: 1})\n"
        "for _ in tqdm(range(2), evil + '\\udcff', postfix=evil): time.sleep(0.3)"
    )
    assert not any(WIDGET in bundle for bundle in cell.outputs)
    assert (mode == "widget") == bool(cell.of_type("comm_open"))
    assert "<script" not in json.dumps(
        [message["content"].get("data", {}).get("text/html") for message in cell.messages]
    )
    assert "<script" not in json.dumps(cell.of_type("comm_msg"))
    assert "&lt;script&gt;" in cell.html
    assert "[0-1] <script>$x$" in cell.text


def test_text_mode_prefixes_lines_and_throttles_bars(kernel):
    cell = kernel.run(
        "%%xla_spawn -n 2 --display text\nimport time\nfrom tqdm import trange\nprint('a', end='')\n"
        "for _ in trange(300, mininterval=0, leave=False): time.sleep(0.01)\nprint('b')\nprint('no newline', end='')"
    )
    lines = cell.printed.splitlines()
    assert lines[0] == "2 ranks on CPU (torch_xla)"
    assert {"[0] ab", "[1] ab", "[1] no newline"} <= set(lines)
    assert sum("/300" in line for line in lines) <= 1 + cell.seconds / 5
    assert not cell.outputs


def test_a_kaggle_batch_run_gets_text(kernel):
    kernel.run("import os\nos.environ['KAGGLE_KERNEL_RUN_TYPE'] = 'Batch'")
    cell = kernel.run("%%xla_spawn -n 1\nprint('hello')")
    kernel.run("del os.environ['KAGGLE_KERNEL_RUN_TYPE']")
    assert "[0] hello" in cell.printed


def test_status_shows_any_earlier_run(kernel):
    assert "No run" in kernel.fail("%xla_status -1", "UsageError").error
    kernel.fail("%%xla_spawn -n 1\nxla_magic.log(first=1)\n1 / 0")
    first = kernel.value("xla_magic.last_run().id")
    kernel.run("%%xla_spawn -n 1\nprint('second')")
    assert "second" in kernel.run("%xla_status").html
    for name in ("-2", first, first[-6:]):
        html = kernel.run(f"%xla_status {name}").html
        assert "ZeroDivisionError" in html
        assert "<svg" in html


@pytest.mark.parametrize("interrupted", [1, 2, 3])
def test_a_dashboard_that_was_interrupted_as_it_opened_still_closes(
    tmp_path, monkeypatch, interrupted
):
    shown = []

    def display(bundle, key, *, update=False):
        shown.append(bundle)
        if len(shown) == interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(live, "_display", display)
    viewer = live.WidgetViewer(record(tmp_path, b"text\n").run)
    with pytest.raises(KeyboardInterrupt):
        viewer.refresh()
    viewer.close()
    assert any("xm-foot" in bundle.get("text/html", "") for bundle in shown[interrupted:])


def test_a_card_is_redrawn_while_a_prompt_blocks_the_cell(monkeypatch):
    shown = queue.Queue()
    monkeypatch.setattr(live, "_display", lambda bundle, key, update=False: shown.put(bundle))
    run = running(2)
    viewer = live.LiveViewer(run)
    viewer.refresh(at_once=True)
    run.apply(0, 1, RankChanged(RankState.PAUSED))
    while "Paused" not in shown.get(timeout=60).get("text/html", ""):
        pass
    viewer.close()
    assert shown.queue[-1]["text/html"] == ""


def test_the_stop_button_is_on_only_between_cells_and_asks_once(monkeypatch):
    events = EventManager(None, available_events)
    monkeypatch.setattr(live, "shell", lambda: types.SimpleNamespace(events=events))
    requests = []
    button = live.StopButton(lambda: requests.append("stop"))
    states = [button.widget.disabled]
    for event in ("post_run_cell", "pre_run_cell", "post_run_cell"):
        events.trigger(event, None)
        states.append(button.widget.disabled)
    assert states == [True, False, True, False]
    for _ in range(2):
        button.widget.click()
        events.trigger("post_run_cell", None)
    assert (requests, button.widget.description) == (["stop"], "Stopping")
    button.close()
    assert not any(events.callbacks.values())


def test_under_debug_the_failed_rank_is_paused_and_the_others_are_stopped(kernel):
    code = "%%xla_spawn -n 2 --debug --display html\nimport time\n1 / rank\ntime.sleep(60)"
    cell = kernel.fail(code, answers=["q"])
    frames = [message["content"].get("data", {}).get("text/html", "") for message in cell.messages]
    paused = [frame for frame in frames if "</span> Paused" in frame]
    assert paused and all("</span> stopped" in frame for frame in paused)
    assert not any("</span> running" in frame for frame in paused)
    assert "</span> failed" in cell.html and "%xla_runs" in cell.html


@pytest.mark.parametrize(
    ("is_stored", "whereabouts"), [(True, "are in run/events.jsonl"), (False, "are not shown")]
)
def test_outputs_beyond_the_hundredth_are_counted(monkeypatch, capsys, is_stored, whereabouts):
    monkeypatch.setattr(rich, "shell", lambda: None)
    run = running(1)
    for number in range(102):
        run.apply(0, 0, Shown({"text/plain": str(number)}))
    if not is_stored:
        run.apply(0, None, Unstored(Shown.tag))
    rich.RichOutputs(run).close()
    assert capsys.readouterr().out.endswith(f"99\n2 more outputs from display() {whereabouts}\n")


def test_a_last_value_that_is_no_literal_prints_as_it_did_in_the_rank():
    assert repr(rich.last_value({"text/plain": "tensor(1.)"})) == "tensor(1.)"


def test_text_mode_does_not_print_again_what_a_resumed_run_has_copied(capsys):
    run = running(1)
    run.apply(0, None, AttemptBegan(-1, 2, "", [0], earlier_run="earlier"))
    run.apply(0, 0, Output(b"copied\n"))
    viewers.TextViewer(run).close()
    printed = capsys.readouterr().out
    assert "[0] own 0" in printed and "copied" not in printed
