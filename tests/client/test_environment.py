import pytest

from xla_magic.client import environment, user_modules
from xla_magic.integrations import hub
from xla_magic.protocol.hosts import Environment

COLAB = """
import sys, types
import huggingface_hub.utils._runtime as runtime
runtime._is_google_colab, asked = True, []
colab = sys.modules['google.colab'] = types.ModuleType('google.colab')
colab.userdata = types.SimpleNamespace(get=lambda name: asked.append(name) or 'hf_' + 'hunter2')
colab.errors = sys.modules['google.colab.errors'] = types.SimpleNamespace(Error=OSError)
"""


@pytest.mark.parametrize(
    ("name", "is_carried"),
    [
        ("TPU_MIN_LOG_LEVEL", True),
        ("TPU_MEGACORE", True),
        ("PATH_TO_DATA", True),
        ("HOMEWORK", True),
        ("TPU_WORKER_ID", False),
        ("TPU_LIBRARY_PATH", False),
        ("PATH", False),
        ("WANDB_SERVICE", False),
        ("WANDB_PROJECT", True),
    ],
)
def test_what_the_notebook_sets_reaches_other_hosts_unless_it_names_this_one(name, is_carried):
    notebook = Environment({name: "new", "TPU_PRESET": "same"}, "/", [])
    carried = environment.for_other_hosts(notebook, {"TPU_PRESET": "same"})
    assert carried == ({name: "new"} if is_carried else {})


def test_colabs_hub_token_reaches_the_ranks_and_no_file(new_kernel):
    kernel = new_kernel(env={"HF_HOME": "hub"})
    kernel.run(COLAB)
    cell = "%%xla_spawn -n 1 --backend torch --out token {}\nimport huggingface_hub\ntoken = huggingface_hub.get_token()"
    kernel.run(cell.format("--env HF_TOKEN=mine"))
    assert kernel.value("token") == "mine"
    kernel.run(cell.format(""))
    assert kernel.value("token, asked, 'HF_TOKEN' in __import__('os').environ") == (
        "hf_hunter2",
        ["HF_TOKEN"],
        False,
    )
    stored = [*kernel.folder.glob(".xla_magic/**/*"), *kernel.folder.glob("hub/**/*")]
    assert not any(b"hunter2" in path.read_bytes() for path in stored if path.is_file())


@pytest.mark.parametrize(
    ("module", "asks"), [("transformers.models", True), ("mine", True), ("numpy", False)]
)
def test_colab_is_asked_for_the_token_only_if_the_hub_may_be_used(
    module, asks, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text("def load():\n    import transformers")
    monkeypatch.syspath_prepend(tmp_path)
    assert any(map(hub._uses_hub, user_modules.imports([module]))) == asks
