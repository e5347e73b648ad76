import errno
import re
import sys
from unittest import mock

import pytest

import xla_magic
from tests.cells import IMPORTS, RUN_SCRIPT
from xla_magic.export import side_file

UNDO = "del json.shout, reading.BACKSLASH['e']; reading.WHITESPACE_STR = ' \\t\\n\\r'"
FORGET_REPLAYED = "xla_magic.client.session.current().imports.libraries.replayed.clear()"


def test_it_overwrites_only_what_it_wrote(kernel):
    kernel.run("%%xla_spawn -n 1 --name first\nprint(1)")
    kernel.run("%%xla_spawn -n 1\nprint(2)")
    kernel.run("%xla_export train.py")
    assert "Wrote train.py" in kernel.run("%xla_export train.py first").text
    text = (kernel.folder / "train.py").read_text()
    assert "print(1)" in text
    files = {"train.py": text + "# Mine.\n", "mine.py": "", "a.inputs": "a", "b.results.pt": "b"}
    for name, content in files.items():
        (kernel.folder / name).write_text(content)
    for line, why in {
        "train.py": "has been edited",
        "mine.py": "was not written by %xla_export",
        "a.py": "a.inputs was not written",
        "b.py": "would overwrite b.results.pt",
        "": "takes one file",
        "c.txt": "ends in .py",
        "no/c.py": "no folder",
        "xla_magic.py": "would hide the module",
        "c.py other": "No run",
    }.items():
        assert why in kernel.fail(f"%xla_export {line}", "UsageError").error
    assert {
        path.name: path.read_text()
        for path in kernel.folder.glob("[!.]*.*")
        if path.name != "train.inputs"
    } == files


def test_the_environment_is_written_only_when_asked_for(kernel):
    kernel.run("import os\nos.environ['MY_SETTING'] = 'some value'")
    kernel.run("%%xla_spawn -n 1 --env API_KEY=zqxw9876\nos.environ['MY_SETTING']")
    printed = kernel.run("%xla_export train.py").text
    assert "had set MY_SETTING" in printed and "It reads API_KEY" in printed
    for flag, count in (("", 0), ("--with-secrets", 2)):
        kernel.run(f"%xla_export {flag} train.py")
        text = (kernel.folder / "train.py").read_text()
        assert ("some value" in text) + ("zqxw9876" in text) == count
    kernel.run("del os.environ['MY_SETTING']")


def test_after_a_restart_it_takes_the_present_values_and_says_so(notebook, export):
    notebook.run("lr, total = 1, [0]")
    notebook.run("%%xla_spawn -n 1 --each n=[3,4] --out total --timeout 90\ntotal[0] += lr * n")
    notebook.session.launches.clear()
    notebook.run("del lr")
    with pytest.raises(xla_magic.UsageError, match="Run the cells that define `lr`"):
        export()
    notebook.run("lr = 2")
    script = export()
    assert "present values" in script.notes
    assert "`total` may already be what the run returned" in script.notes
    for part in ("lr = 2", 'each={"n": [3, 4]}', "timeout=90.0", "nprocs=1"):
        assert part in script.text


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        ("%%xla_spawn -n 1 --keep\npass", "Run those cells again"),
        ("%%xla_spawn --env NOT_SET=1\npass", "--env NOT_SET, whose value is not stored"),
        ("import xla_magic\nxla_magic.spawn(abs)", "Run it again"),
    ],
)
def test_after_a_restart_it_refuses_what_it_cannot_make_again(notebook, export, cell, why):
    notebook.run(cell)
    notebook.session.launches.clear()
    with pytest.raises(xla_magic.UsageError, match=why):
        export()


def test_a_folder_that_cannot_be_written_and_a_wrong_side_file_are_named(notebook, export, folder):
    notebook.run("%%xla_spawn\npass")
    with pytest.raises(xla_magic.UsageError, match=r"has no `model`\. It is from another export"):
        export().run()["saved"]["model"]
    (folder / "train.inputs").unlink()
    (folder / "train.inputs").mkdir()
    with pytest.raises(xla_magic.UsageError, match=r"train\.inputs was not written by"):
        export()
    full = OSError(errno.ENOSPC, "No space left")
    (folder / "train.inputs").rmdir()
    with (
        mock.patch("os.replace", side_effect=full),
        pytest.raises(xla_magic.UsageError, match="No space"),
    ):
        export()


def test_a_script_leaves_the_tpu_to_its_ranks_and_repeats_kept_cells(kaggle):
    kaggle.run(f"{IMPORTS}\nw, seen, d = torch.ones(1).to(xm.xla_device()), [], xm.xla_device()")
    kaggle.run("%%time\ndef grow(): w.add_(torch.ones(1, device=d)); seen.append(w.item())")
    kaggle.run("%%xla_spawn -n 1 --keep\ngrow()")
    kaggle.fail("%%xla_spawn --keep\n1 / 0")
    kaggle.run("seen.clear()\nnn.Module.note = 'set'")
    kaggle.run("%%xla_spawn --keep\ngrow()\nprint(seen, xr.device_type(), nn.Module.note)")
    printed = kaggle.run("%xla_stop\n%xla_export train.py\ndel nn.Module.note").text
    assert "2 kept cells before it" in printed and "did not succeed, and is left out" in printed
    assert "def grow():" in (kaggle.folder / "train.py").read_text()
    assert "[3.0] TPU set" in kaggle.run(f"!{sys.executable} train.py").text


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (None, "needs .* beside it"),
        (b"other", "not written by"),
        (side_file.MARK + b"3", "Upgrade"),
    ],
)
def test_a_side_file_that_cannot_be_read_is_explained(tmp_path, content, why):
    if content:
        (tmp_path / "a.inputs").write_bytes(content)
    with pytest.raises(xla_magic.UsageError, match=why):
        xla_magic.SavedInputs("a.inputs", {"__file__": str(tmp_path / "a.py")})


def test_a_script_replays_what_the_notebook_did_to_libraries_and_assigns_nothing(kernel):
    kernel.run("""import json, json.decoder as reading, json.encoder, types
CFG = types.SimpleNamespace(); CFG.FLAGS = CFG.INFINITY = 1
reading.WHITESPACE_STR += '_'
def shout(text): return text.upper()
json.shout, escapes = shout, reading.BACKSLASH
reading.BACKSLASH['e'] = 'E'""")
    kernel.run("json.passing = shout")
    kernel.run("%%xla_spawn -n 1 --keep\njson.passing")
    kernel.run("del json.passing")
    kernel.run("""%%xla_spawn --keep
assert escapes is json.decoder.BACKSLASH and not hasattr(json, 'passing')
CFG, print(json.decoder.WHITESPACE_STR[-1], json.shout('a'))""")
    kernel.run(f"%xla_stop\n%xla_export train.py\n{UNDO}")
    script = (kernel.folder / "train.py").read_text()
    assert re.search("this changes .*`json.shout`", script) and "encoder.INFINITY" not in script
    try:
        assert "_ A" in kernel.run(RUN_SCRIPT).text
    finally:
        kernel.run(f"{UNDO}\n{FORGET_REPLAYED}")
