import os
import re

import pytest

from xla_magic.errors import SpawnError, UsageError

SECRET = "q7w8e9r0t1y2u3i4"
SHAPED = "hf_" + "aB3" * 10
# The set-up, the value that must stay out, and an expression for the cell.
HIDDEN = {
    "a variable": (f"api_key = '{SECRET}'", SECRET, "api_key"),
    "a short password": ("password = 'zqx'", "zqx", "password"),
    "an entry": (f"config = {{'lr': 1, 'hf_token': '{SECRET}'}}", SECRET, "config"),
    "by its shape": (f"words = ['a', '{SHAPED}']", SHAPED, "words"),
    "a part of a text": (f"token = '{SECRET}'; header = f'Bearer {{token}}'", SECRET, "header"),
    "in an address": ("address = 'https://me:zqxw9876@host/db'", "zqxw9876", "address"),
    "in an object": (
        f"class Client:\n    def __init__(self, own): self.auth = own\nclient = Client('{SECRET}')",
        SECRET,
        "client.auth",
    ),
    "in a class": (f"class CFG:\n    wandb_key = '{SECRET}'  # {SECRET}", SECRET, "CFG.wandb_key"),
    "in a function": (
        f"def f(n): return dict(token='{SECRET}'), f'{{n}} {SHAPED}'",
        SHAPED,
        "f(1)",
    ),
    "in the cell": ("", SECRET, f"dict(secret='{SECRET}')"),
    "from Kaggle": (
        f"class Store:\n    def get_secret(self, name): return '{SECRET[::-1]}'[::-1]\n"
        "own = Store().get_secret('HF')",
        SECRET,
        "own",
    ),
    "from the environment": ("import os\nwhere = os.environ['WHERE']", "/some/place", "where"),
    "computed from it": ("import os\nn = int(os.getenv('COUNT', 1)) + 1", "918274", "n"),
    "within a value": (
        "import os\nfiles = [os.environ['WHERE'] + '/a', os.environ.get('WHERE')]",
        "/some/place",
        "files",
    ),
    "all of it": ("import os\nenv = dict(os.environ)", "/some/place", "env['WHERE']"),
}


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("WHERE", "/some/place")
    monkeypatch.setenv("COUNT", "918273")


@pytest.mark.parametrize("case", HIDDEN)
def test_a_secret_is_read_from_the_environment_and_not_written(notebook, export, monkeypatch, case):
    setup, secret, expression = HIDDEN[case]
    notebook.run(setup)
    notebook.run(f"%%xla_spawn --out answer\nanswer = {expression}")
    script = export()
    assert secret.encode() not in script.bytes
    names = re.findall(r"\w+", re.search("It reads (.*) from the environment", script.notes)[1])
    for name in set(names) - {"and", *os.environ}:
        with pytest.raises((KeyError, SpawnError), match=r"^'\w+'$|raised KeyError"):
            script.run()
        parts = {"TOKEN": SECRET, "in an address": "me:zqxw9876"}
        monkeypatch.setenv(name, parts.get(name) or parts.get(case, secret))
    assert script.run()["answer"] == notebook.value("answer")
    assert secret.encode() in export(with_secrets=True).bytes


def test_ordinary_texts_are_written(notebook, export, monkeypatch):
    monkeypatch.setenv("LOGNAME", "root")
    values = "pad_token, eos_token, key, sort_key, author, tokenizer, tokens, words, here"
    notebook.run(
        f"import os\n{values} = '[PAD]', '<|endoftext|>', 'label', 'input_ids', 'Jane_Austen', "
        "'bert-base-uncased', 'some-words', ['root'], os.getcwd()"
    )
    notebook.run(f"%%xla_spawn\n{values}")
    assert "environ" not in export().text


def test_a_text_that_was_typed_into_a_definition_is_not_the_environments(notebook, export):
    notebook.run("import os\nos.environ['WHERE']\ndef f(where='/some/place'): return where")
    notebook.run("%%xla_spawn\nf()")
    assert "environ[" not in export().text


def test_what_was_computed_from_the_environment_keeps_its_other_inputs(notebook, export):
    notebook.run("import os\nk = 2\nn = len(os.environ['WHERE']) * k\nk = 3")
    notebook.run("%%xla_spawn --out answer\nanswer = n")
    assert export().run()["answer"] == 22


def test_a_placeholder_is_looked_up_once(notebook, export):
    notebook.run("api_key = 'API_KEY'")
    notebook.run("%%xla_spawn\napi_key")
    assert 'api_key = os.environ["API_KEY"]' in export().text


def test_a_secret_that_cannot_be_taken_out_is_refused(notebook, export):
    notebook.run(f"token = '{SECRET}'; raw = bytearray(token.encode())")
    notebook.run("%%xla_spawn\nraw")
    with pytest.raises(UsageError, match=r"TOKEN is inside bytes.*--with-secrets"):
        export()
