"""Nothing private is stored, sent or left open, and nothing from an open socket is unpickled."""

import dataclasses
import stat

import numpy as np
import pytest
import torch

from tests.cells import IMPORTS
from xla_magic.client import user_modules
from xla_magic.export import command
from xla_magic.worker.coordination import peers

LISTENING = """
import psutil
dist.init_process_group({})
dist.barrier()
xla_magic.gather([rank], DataLoader(range(2), sampler=DistributedSampler(range(2), 2, rank)))
sockets = psutil.Process().net_connections()
addresses = sorted({{socket.laddr.ip for socket in sockets if socket.status == 'LISTEN'}})
"""


def test_only_the_words_of_a_configuration_are_stored_as_text(notebook, folder):
    notebook.run("""
class CFG: optimizer, password, rate = 'adamw', 'tuna', 0.5
pw, word, record = 'swordfish', 'marlin', {'name': 'barracuda'}""")
    notebook.run("%%xla_spawn --each kind=['resnet']\nCFG, pw, word, record")
    stored = b"".join(path.read_bytes() for path in folder.rglob("events.jsonl"))
    private = [b"swordfish", b"marlin", b"barracuda", b"tuna"]
    assert [text for text in (*private, b"adamw", b"resnet") if text in stored] == [
        b"adamw",
        b"resnet",
    ]


def test_an_export_with_secrets_is_for_its_owner_alone(notebook, folder):
    notebook.run("token = 'q7w8e9r0t1y2u3i4'")
    notebook.run("%%xla_spawn\ntoken")
    session = notebook.session
    script = folder / "train.py"
    for with_secrets in (False, True):
        with notebook.entered():
            command.export(
                session,
                session.last_run(),
                str(script),
                notebook.namespace,
                with_secrets=with_secrets,
            )
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (script, script.with_suffix(".inputs"))]
    assert modes == [0o600, 0o600]


def test_a_packages_dot_files_stay_on_this_host(tmp_path, monkeypatch):
    for name in ("__init__.py", "words.txt", ".env", ".git/config", "inner/.netrc"):
        (tmp_path / ".hidden/parcel" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / ".hidden/parcel" / name).touch()
    monkeypatch.syspath_prepend(tmp_path / ".hidden")
    assert sorted(dict(user_modules._files_of("parcel"))) == [
        "parcel/__init__.py",
        "parcel/words.txt",
    ]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, float("inf"), "é\ud800", b"\0", (), {(1, 2): {"a": []}}],
        [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.empty(0, 2)],
        [np.arange(6).reshape(2, 3).T, np.float32(1), np.zeros(0), np.array(2.0)],
    ],
)
def test_plain_values_travel_without_a_pickle(value):
    assert repr(peers.decode_plain(peers.encode_plain(value) + b"  ")) == repr(value)


@pytest.mark.parametrize("value", [{1}, np.array([None]), dataclasses.MISSING, [range(2)]])
def test_other_values_are_not_taken_for_plain(value):
    with pytest.raises(peers.NotPlain):
        peers.encode_plain(value)


def test_nothing_that_came_through_gloo_is_unpickled(kernel):
    kernel.run(IMPORTS + "import fractions")
    kernel.run("""%%xla_spawn -n 2 --out rows,leaked
from xla_magic.backends.process_groups import PrivateGroup
sent, exchange = [], PrivateGroup.exchange
PrivateGroup.exchange = lambda self, data: sent.append(data) or exchange(self, data)
loader = DataLoader(range(2), sampler=DistributedSampler(range(2), 2, rank, shuffle=False))
rows = list(map(str, xla_magic.gather([fractions.Fraction(1, rank + 2)], loader)))
leaked = [b'Fraction' in data for data in sent]""")
    assert kernel.value("rows, set(leaked)") == (["1/2", "1/3"], {False})


@pytest.mark.parametrize(
    ("flags", "arguments"), [("", "'xla', init_method='xla://'"), ("--backend torch", "'gloo'")]
)
def test_on_one_host_the_ranks_listen_on_loopback_only(kernel, flags, arguments):
    kernel.run(IMPORTS if flags else IMPORTS + "import torch_xla.distributed.xla_backend")
    kernel.run(f"%%xla_spawn -n 2 {flags} --gather addresses{LISTENING.format(arguments)}")
    assert kernel.value("addresses") == [["127.0.0.1"]] * 2
