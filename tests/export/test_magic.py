import sys

import pytest

import xla_magic
from tests.cells import IMPORTS
from xla_magic.export import side_file

FORGET = "__import__('xla_magic.client.session').client.session.current().launches.clear()"


def test_it_overwrites_only_what_it_wrote(kernel):
    kernel.run("%%xla_spawn -n 1 --name first\nprint(1)")
    kernel.run("%%xla_spawn -n 1\nprint(2)")
    kernel.run("%xla_export train.py")
    assert "Wrote train.py" in kernel.run("%xla_export train.py first").text
    text = (kernel.folder / "train.py").read_text()
    assert "print(1)" in text
    files = {"train.py": text + "# Mine.\n", "mine.py": "", "a.inputs": "a", "b.results.pt": "b"}
    for name, own in files.items():
        (kernel.folder / name).write_text(own)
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
        own.name: own.read_text()
        for own in kernel.folder.glob("[!.]*.*")
        if own.name != "train.inputs"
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


def test_after_a_restart_it_takes_the_present_values_and_says_so(kernel):
    kernel.run("lr, total = 1, [0]")
    kernel.run("%%xla_spawn -n 1 --each n=[3,4] --out total --timeout 90\ntotal[0] += lr * n")
    kernel.run(f"{FORGET}\ndel lr")
    assert "Run the cells that define `lr`" in kernel.fail("%xla_export a.py", "UsageError").error
    printed = kernel.run("lr = 2\n%xla_export a.py").text
    assert "present values" in printed and "`total` may already be what the run returned" in printed
    text = (kernel.folder / "a.py").read_text()
    assert all(own in text for own in ("lr = 2", 'each={"n": [3, 4]}', "timeout=90.0", "nprocs=1"))
    kernel.run("%%xla_spawn -n 1 --keep\npass")
    assert "Run those cells again" in kernel.fail(f"{FORGET}\n%xla_export a.py", "UsageError").error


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
json.shout = shout""")
    kernel.run("%%xla_spawn -n 1\nCFG, print(json.decoder.WHITESPACE_STR[-1], json.shout('a'))")
    kernel.run("%xla_export train.py\ndel json.shout; reading.WHITESPACE_STR = ' \\t\\n\\r'")
    script = (kernel.folder / "train.py").read_text()
    assert "this changes `json.shout`." in script and "encoder.INFINITY" not in script
    assert "_ A" in kernel.run(f"!{sys.executable} train.py").text
