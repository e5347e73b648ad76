"""A trial that is copied into the ranks takes a copy of its study and sampler along."""

import weakref
from typing import Any

from xla_magic.checks import mistakes
from xla_magic.integrations.integration import RankServices, services
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Original
from xla_magic.watching import harmlessly

_TRIAL = Library("optuna", "5.1", "5.1").monitor("notice a copied trial", "optuna.trial._trial")
_made_here: weakref.WeakSet[Any] = weakref.WeakSet()


@_TRIAL.wraps("Trial.__init__")
def _make(original: Original, trial: Any, *args: Any, **kwargs: Any) -> None:
    _made_here.add(trial)
    original(trial, *args, **kwargs)


@_TRIAL.wraps("Trial._suggest")
def _suggest(original: Original, trial: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    with harmlessly:
        if trial not in _made_here and name not in trial.params:
            services.rank().warn(mistakes.TRIAL_SUGGESTS.warning(place=services.rank().place()))
    return original(trial, name, *args, **kwargs)


@_TRIAL.observes("Trial.report Trial.set_user_attr")
def _record(rank: RankServices, trial: Any, *_: Any, **__: Any) -> None:
    if trial not in _made_here and type(trial.storage).__name__ == "InMemoryStorage":
        rank.warn(mistakes.TRIAL_REPORTS.warning(place=rank.place()))
