"""The notebook's one input box, lent to one rank at a time.

Ranks ask on the event loop. The cell's own thread puts the questions to the user.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    rank: int
    text: str
    prompt: str | None
    """The prompt is None if there is only text to show."""
    secret: bool = False
    answer: Callable[[str, str], None] = lambda line, refusal: None


class PromptQueue:
    def __init__(self, wake: threading.Event, refusal: str = "") -> None:
        self._wake = wake
        self._refusal = refusal
        self._lock = threading.Lock()
        self._queue: list[Question] = []
        self._takes_newcomers = True
        self.holder: int | None = None
        """The rank that has the input box."""

    @property
    def is_busy(self) -> bool:
        return self.holder is not None or any(queued.prompt is not None for queued in self._queue)

    def ask(self, question: Question) -> None:
        if self._refusal:
            question.answer("", self._refusal)
            return
        with self._lock:
            if self._takes_newcomers or question.rank == self.holder:
                self._queue.append(question)
        self._wake.set()

    def release(self, rank: int, last_words: str = "") -> None:
        with self._lock:
            self._queue = [
                queued for queued in self._queue if queued.rank != rank or queued.prompt is None
            ]
            if self.holder == rank:
                self.holder = None
            if last_words:
                self._queue.append(Question(rank, last_words, None))
        self._wake.set()

    def admit(self, newcomers: bool) -> None:
        """After a failure, the rank at the prompt may finish, but no other gets a turn."""
        with self._lock:
            self._takes_newcomers = newcomers
            self._queue = [queued for queued in self._queue if queued.rank == self.holder]

    def take(self) -> Question | None:
        with self._lock:
            due = [
                queued
                for queued in self._queue
                if self.holder in (None, queued.rank) or queued.prompt is None
            ]
            if not due:
                return None
            question = min(due, key=lambda queued: (queued.prompt is not None, queued.rank))
            self._queue.remove(question)
            if question.prompt is not None:
                self.holder = question.rank
            return question
