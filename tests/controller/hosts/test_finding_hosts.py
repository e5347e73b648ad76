"""What --hosts makes of the answers of gcloud and Ray. Neither of them runs here."""

import dataclasses
import importlib.util
import json

import pytest

from tests.backends.test_layout import chips
from xla_magic import UsageError
from xla_magic.client.environment import capture
from xla_magic.controller.hosts import transports
from xla_magic.machine import facts

TWO_SLICES = [("head", 0, ""), ("a0", 4, "a"), ("a1", 4, "a"), ("b0", 4, "b")]


def notebook_with(**env):
    return dataclasses.replace(capture(), env=env)


@pytest.fixture
def cluster(monkeypatch):
    """The nodes that Ray lists, each as its address, its chips and its slice."""
    nodes = []

    def ask(*_):
        keys = ("address", "chips", "slice")
        return [{"id": node[0], "cores": 1, **dict(zip(keys, node, strict=True))} for node in nodes]

    monkeypatch.setattr(transports, "_ask", ask)
    return nodes


@pytest.mark.parametrize(
    ("nodes", "env", "names"),
    [
        (TWO_SLICES[:3], {}, ["a0", "a1"]),
        (TWO_SLICES[:3], {"TPU_NAME": "other"}, ["a0", "a1"]),
        (TWO_SLICES, {"TPU_NAME": "b"}, ["b0"]),
    ],
)
@pytest.mark.parametrize("spec", ["ray", "auto"])
def test_ray_gives_the_nodes_of_one_slice(cluster, spec, nodes, env, names):
    cluster += nodes
    tpu = chips("v4", 4, workers=["w0", "w1"])
    ways = transports.find(spec, tpu, notebook_with(RAY_ADDRESS="head:6379", **env))
    assert [way.name for way in ways] == names


def test_of_several_slices_the_user_must_choose_one(cluster):
    cluster += TWO_SLICES
    with pytest.raises(UsageError, match=r"slices a and b\. Choose one.*TPU_NAME"):
        transports.find("ray", None, notebook_with())


def test_a_detached_controller_names_the_nodes_that_it_cannot_see(cluster):
    cluster += TWO_SLICES[:2]
    with pytest.raises(UsageError, match="Ray does not show a1 there"):
        transports.from_within("ray", {"a0": "a0", "a1": "a1"}, notebook_with())


def test_ray_must_be_installed(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install ray"):
        transports.find("ray", None, notebook_with())


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (None, "gcloud is not installed"),
        ("Updates are available", "could not describe pod: its answer is not JSON"),
        (json.dumps({"state": "STOPPED"}), "The TPU pod is STOPPED, not READY"),
    ],
)
def test_an_answer_of_gcloud_that_names_no_workers_is_explained(tmp_path, answer, said):
    if answer:
        (tmp_path / "gcloud").write_text(f"#!/bin/sh\necho '{answer}'")
        (tmp_path / "gcloud").chmod(0o755)
    with pytest.raises(UsageError, match=said):
        transports.find("gcloud:pod", None, notebook_with(PATH=str(tmp_path)))


def test_a_host_is_named_only_once():
    with pytest.raises(UsageError, match="names a host twice"):
        transports.find("a, a", None, notebook_with())


@pytest.mark.parametrize(
    ("login", "address"), [("10.0.0.1 5000 10.0.0.2 22", "10.0.0.2"), ("", "127.0.0.1")]
)
def test_with_no_route_to_its_peer_a_host_gives_the_address_of_its_login(
    monkeypatch, login, address
):
    def unknown(*_, **__):
        raise OSError("Name or service not known")

    monkeypatch.setenv("SSH_CONNECTION", login)
    for function in ("socket", "gethostbyname"):
        monkeypatch.setattr(facts.socket, function, unknown)
    assert facts._address_facing("known-only-to-ssh") == address
