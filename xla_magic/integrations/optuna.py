"""A trial that is copied into the ranks takes a copy of its study and sampler along."""

from __future__ import annotations

import weakref
from typing import Any

from xla_magic.checks.mistakes import Mistake
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank
from xla_magic.watching import harmlessly


def install(patcher: Patcher, services: CurrentRank) -> None:
    made_here: weakref.WeakSet[Any] = weakref.WeakSet()

    def warn(text: str) -> None:
        place = services().place()
        services().warn(
            f"The ranks have copies of the trial ({place}), so {text}",
            Mistake.COPIED_TRIAL,
            "trial",
        )

    def make(original: Original, trial: Any, *args: Any, **kwargs: Any) -> None:
        made_here.add(trial)
        original(trial, *args, **kwargs)

    def suggest(original: Original, trial: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        with harmlessly:
            if trial not in made_here and name not in trial.params:
                warn(
                    "every trial gets the same values. Call trial.suggest_... in the notebook, "
                    "and pass the values on."
                )
        return original(trial, name, *args, **kwargs)

    def record(original: Original, trial: Any, *args: Any, **kwargs: Any) -> Any:
        with harmlessly:
            if trial not in made_here and type(trial.storage).__name__ == "InMemoryStorage":
                warn("the study never hears of this. Return it, and report it in the notebook.")
        return original(trial, *args, **kwargs)

    def adapt(editor: Editor) -> None:
        editor.wrap("Trial.__init__", make)
        editor.wrap("Trial._suggest", suggest)
        editor.wrap("Trial.report", record)
        editor.wrap("Trial.set_user_attr", record)

    patcher.apply(catalog.OPTUNA_TRIAL, adapt)
