import importlib
import sys

import pytest

from xla_magic.patches.patch import Library, Patch
from xla_magic.patches.patcher import Patcher

SOURCE = """
__version__ = '3.0'
def double(x): return 2 * x
class Box:
    @staticmethod
    def size(x): return x
"""


@pytest.fixture
def patcher(tmp_path, monkeypatch):
    (tmp_path / "boxes.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    patcher = Patcher()
    yield patcher
    patcher.close()
    sys.modules.pop("boxes", None)


def patch(*targets, **more):
    return Patch(Library("boxes", "1.0", "2.0"), "count boxes", ["boxes"], [*targets], **more)


def add_one(original, x):
    return original(x) + 1


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_patch_applies_before_or_after_the_import_and_can_be_undone(patcher, is_imported):
    if is_imported:
        importlib.import_module("boxes")
    patcher.wrap(patch("double", "Box.size"), add_one)
    assert ("boxes" in sys.modules) == is_imported
    boxes = importlib.import_module("boxes")
    assert (boxes.double(2), boxes.Box().size(2), patcher.failures) == (5, 3, [])
    patcher.close()
    assert (boxes.double(2), boxes.Box().size(2)) == (4, 2)


@pytest.mark.parametrize("missing", ["gone", "Box.gone", "Gone.size"])
@pytest.mark.parametrize("is_required", [False, True])
def test_a_missing_target_changes_nothing_and_is_reported(patcher, missing, is_required):
    patcher.replace(patch("double", missing, is_required=is_required), "new")
    boxes = importlib.import_module("boxes")
    assert boxes.double(2) == 4
    assert not any(
        hasattr(owner, name) for owner in (boxes, boxes.Box) for name in ("gone", "Gone")
    )
    (failure,) = patcher.failures
    assert failure.is_required == is_required
    assert failure.text.startswith(
        f"With this boxes 3.0, xla_magic cannot count boxes: boxes has no {missing}. "
        "That works with boxes 1.0 to 2.0."
    )


@pytest.mark.parametrize("mistake", [lambda editor: 1 / 0, lambda editor: editor.replace("Box", 1)])
def test_an_edit_that_fails_halfway_is_rolled_back_and_the_import_goes_on(patcher, mistake):
    patcher.apply(patch("double"), lambda editor: (editor.wrap("double", add_one), mistake(editor)))
    boxes = importlib.import_module("boxes")
    assert (boxes.double(2), boxes.Box.size(1)) == (4, 1)
    assert "changing boxes raised" in patcher.failures[0].text


def test_a_patch_with_its_own_code_is_installed_only_where_it_is_meant(patcher, monkeypatch):
    declared = patch(when="torch_xla torch_tpu")
    declared.wraps("double Box.size")(add_one)
    monkeypatch.setattr("xla_magic.patches.patcher.DECLARED", [declared])
    boxes = importlib.import_module("boxes")
    patcher.install("always")
    assert boxes.double(2) == 4
    patcher.install("torch_tpu")
    assert (boxes.double(2), boxes.Box().size(2)) == (5, 3)


def test_an_observer_hears_only_of_a_cells_calls_and_its_error_is_not_the_cells(patcher):
    heard = []
    declared = patch()
    declared.observes("double")(lambda rank, x: heard.append((rank, 1 / x)))
    patcher.apply(declared, *declared.edits)
    double = importlib.import_module("boxes").double
    assert (double(2), heard) == (4, [])
    patcher.observed_rank = lambda: "rank"
    assert (double(2), double(0), heard) == (4, 0, [("rank", 0.5)])


def test_only_a_declared_addition_is_created(patcher):
    patcher.replace(patch(adds=["Box.label"]), "new")
    boxes = importlib.import_module("boxes")
    assert boxes.Box.label == "new"
    patcher.close()
    assert not hasattr(boxes.Box, "label")


@pytest.mark.parametrize(
    "replacement",
    [
        lambda original: 0,
        lambda original, y: 0,
        lambda original, x, y: 0,
        lambda original, y, *rest: 0,
    ],
)
def test_a_target_with_other_parameters_is_left_alone_and_reported(patcher, replacement):
    patcher.wrap(patch("double"), replacement)
    assert importlib.import_module("boxes").double(2) == 4
    assert "cannot count boxes: double now takes (x)." in patcher.failures[0].text


@pytest.mark.parametrize(
    "replacement",
    [
        lambda original, *args: 0,
        lambda original, x, y=1: 0,
        lambda original, y, /: 0,
        lambda original, x, **rest: 0,
    ],
)
def test_a_replacement_that_takes_the_targets_calls_fits(patcher, replacement):
    patcher.wrap(patch("double"), replacement)
    assert (importlib.import_module("boxes").double(2), patcher.failures) == (0, [])


@pytest.mark.parametrize(
    ("oldest", "newest", "notices"),
    [("1.0", "2.10", 1), ("3.1", "4.0", 1), ("3.0", "3.0", 0), ("2.9", "10.0", 0)],
)
def test_a_version_outside_the_range_gets_one_notice(patcher, oldest, newest, notices):
    told = []
    patcher.on_failure = told.append
    for target in ("double", "Box.size"):
        library = Library("boxes", oldest, newest)
        patcher.wrap(Patch(library, "count boxes", ["boxes"], [target]), add_one)
    assert importlib.import_module("boxes").double(2) == 5
    assert ["This is boxes 3.0" in notice.text for notice in told] == [True] * notices


def test_a_library_that_does_not_need_a_patch_is_left_alone(patcher):
    patcher.wrap(patch("double", "gone", only_if=lambda module: False), add_one)
    assert (importlib.import_module("boxes").double(2), patcher.failures) == (4, [])


def test_a_target_that_takes_anything_in_a_library_with_no_version_fits(patcher, tmp_path):
    (tmp_path / "boxes.py").write_text("def double(*numbers): return 2 * numbers[0]")
    patcher.wrap(patch("double"), add_one)
    assert importlib.import_module("boxes").double(2) == 5
    assert patcher.failures == patcher.untested == []
