"""A trial that is copied into the ranks takes a copy of its study and sampler along."""

import weakref
from typing import Any

from xla_magic.checks import mistakes
from xla_magic.integrations.integration import Integration
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank
from xla_magic.watching import harmlessly

TRIAL = Library("optuna", "5.1", "5.1").patch(
    "notice a trial that was copied into the ranks",
    "optuna.trial._trial",
    "Trial.__init__ Trial._suggest Trial.report Trial.set_user_attr",
    monitor=True,
)


def watch(patcher: Patcher, services: CurrentRank) -> None:
    made_here: weakref.WeakSet[Any] = weakref.WeakSet()

    def make(original: Original, trial: Any, *args: Any, **kwargs: Any) -> None:
        made_here.add(trial)
        original(trial, *args, **kwargs)

    def suggest(original: Original, trial: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        with harmlessly:
            if trial not in made_here and name not in trial.params:
                services().warn(mistakes.TRIAL_SUGGESTS.warning(place=services().place()))
        return original(trial, name, *args, **kwargs)

    def record(original: Original, trial: Any, *args: Any, **kwargs: Any) -> Any:
        with harmlessly:
            if trial not in made_here and type(trial.storage).__name__ == "InMemoryStorage":
                services().warn(mistakes.TRIAL_REPORTS.warning(place=services().place()))
        return original(trial, *args, **kwargs)

    def adapt(editor: Editor) -> None:
        editor.wrap("Trial.__init__", make)
        editor.wrap("Trial._suggest", suggest)
        editor.wrap("Trial.report", record)
        editor.wrap("Trial.set_user_attr", record)

    patcher.apply(TRIAL, adapt)


INTEGRATION = Integration(watch=watch)
