"""Naming, listing, comparing, joining and forwarding runs."""

import re
import subprocess
import sys

from tests.kernel import eventually, is_alive

SPAWN = "%%xla_spawn -n 2 --backend torch"
CURVE = "\nfor epoch in range(3):\n    xla_magic.log(epoch=epoch, loss=rate * epoch + rank)\n"
WAIT = "\nimport os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"


def test_runs_are_named_listed_and_compared(kernel):
    kernel.run("rate, same, path, api_key = 0.5, 7, 'data/a.csv', 12345")
    kernel.run(f"{SPAWN} --name slow{CURVE}same, path, api_key;")
    kernel.run("rate, path = 2.5, 'data/b.csv'")
    kernel.run(f"{SPAWN} --name '<b>fast'{CURVE}same, path, api_key  # new")
    listing = kernel.run("%xla_runs")
    header, newest, oldest = listing.text.splitlines()
    assert header.split()[:3] == ["Run", "Time", "Name"] and "&lt;b&gt;fast" in listing.html
    assert "loss 5.5" in newest and "for epoch in range(3):" in newest and "succeeded" in oldest
    compared = kernel.run("%xla_compare slow '<b>fast'")
    rows = {line.split()[0]: line.split()[1:] for line in compared.text.splitlines()[1:]}
    assert rows["rate"] == ["0.5", "2.5"] and rows["path"] == ["'data/a.csv'", "'data/b.csv'"]
    assert "same" not in rows and "+same, path, api_key  # new" in compared.text
    assert compared.html.count("<svg") == 1 and "● slow" in compared.html
    stored = "".join(path.read_text() for path in kernel.folder.rglob("events.jsonl"))
    assert "a.csv" not in stored and "api_key" not in stored
    assert "max 1.5 at epoch 2" in kernel.run("%xla_status slow").text
    digit = kernel.value("xla_magic.last_run().id[-1]")
    assert "No run" in kernel.fail(f"%xla_status {digit}", "UsageError").error


def test_history_covers_items_attempts_and_ranks(kernel):
    cell = kernel.run(
        f"{SPAWN} --each rate=[1,3] --retries 1 --out score{CURVE}"
        "assert rate == 1 or xla_magic.attempt() == 2\nscore = rate / 4"
    )
    assert "score: mean 0.5 ± 0.35" in cell.text
    rows = kernel.value("xla_magic.runs()[-1].history()")
    assert len(rows) == 18
    assert rows[-1] == {"item": "rate=3", "attempt": 2, "rank": 1, "step": 0, "epoch": 2, "loss": 7}


def test_a_bare_wait_passes_over_stopped_runs_and_spares_newer_values(kernel):
    kernel.run(f"{SPAWN} --background --name old --out x,y{WAIT}x = y = 'old'")
    hint = kernel.run(f"{SPAWN} --background{WAIT}").printed
    run = kernel.value("xla_magic.last_run().id")
    assert f"%xla_stop {run} ends it" in hint
    kernel.run(f"{SPAWN} --out x\nx = 'new'")
    kernel.run(f"y = 'mine'\n%mkdir elsewhere\n%cd elsewhere\n%xla_stop {run}")
    (kernel.folder / "go").touch()
    waited = kernel.run("%xla_wait").text
    assert "passed over" in waited and "keeps the value of the later run" in waited
    assert kernel.value("x, y, y_replaced") == ("new", "old", "mine")


def test_two_background_runs_with_one_name_lose_neither_value(kernel):
    for value in (1, 2):
        kernel.run(f"{SPAWN} --background --out x\nx = {value}")
    assert "now in `x_replaced`" in kernel.run("%xla_wait").text
    assert kernel.value("x, x_replaced") == (2, 1)


def test_a_wait_tells_of_every_run_that_failed(kernel):
    for body in ("1 / 0", "[][0]"):
        kernel.run(f"{SPAWN} --background\n{body}")
    cell = kernel.fail("%xla_wait")
    assert "ZeroDivisionError" in cell.error
    assert re.search(r"failed too: .* raised IndexError", cell.printed)


def test_stopping_one_run_leaves_the_kept_ranks_and_their_run_frees_them(kernel):
    assert "kept" in kernel.run(f"{SPAWN} --keep --name held\nkept = 1").text
    kernel.run(f"{SPAWN} --background --name other{WAIT}")
    kernel.run("%xla_stop other")
    kernel.run(f"{SPAWN} --keep\nkept;")
    assert "2 ranks kept" in kernel.run("%xla_stop held").text


def test_the_last_bar_of_training_stays(kernel):
    kernel.run(f"""{SPAWN}
import torch, tqdm
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
optimizer.param_groups[0]['params'][0].sum().backward()
for epoch in range(3):
    for _ in tqdm.trange(4, desc=f'epoch {{epoch}}', leave=False):
        optimizer.step()
list(tqdm.trange(2, desc='Loading weights'));""")
    assert kernel.value(
        "[(b.label, b.done) for b in xla_magic.runs()[-1].ranks[0].pulse.bars]"
    ) == [("epoch 2", 4)]


def test_a_run_that_is_cut_short_keeps_its_progress(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.start(f"%%xla_spawn -n 2\nimport tqdm\nbar = tqdm.tqdm(total=300)\nbar.update(89){WAIT}")
    assert eventually(
        lambda: any(b'"done":89' in p.read_bytes() for p in tmp_path.rglob("pulses.json")), 90
    )
    kernel.manager.signal_kernel(9)
    assert eventually(lambda: not is_alive(kernel.pid))
    status = subprocess.check_output(
        [sys.executable, "-m", "xla_magic", "status"], cwd=tmp_path, text=True
    )
    assert "89/300" in status and "stopped" in status
