"""A rank's line to the kernel, through its agent."""

import contextlib
import itertools
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable

from xla_magic import system
from xla_magic.diagnostics import suppress
from xla_magic.protocol import ranks
from xla_magic.protocol.events import Pulse
from xla_magic.protocol.messages import Message
from xla_magic.protocol.profiles import Profiled
from xla_magic.protocol.ranks import Answer, RescueAside, SaveAndStop, StopReason, Where
from xla_magic.protocol.wire import Frame, read_frame

_REPORTS = (Pulse, Profiled, ranks.Reached, ranks.Observed, ranks.Finished)
"""No rank waits for an answer to one of these."""


class Channel:
    def __init__(self, descriptor: int, on_where: Callable[[], None]) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._on_where = on_where
        self._lock = threading.RLock()
        self.holds_reports = False
        """Whether reports wait to go with the next message, as each write wakes the agent."""
        self._held: list[bytes] = []
        self._tickets = itertools.count()
        self._asking: dict[int, queue.SimpleQueue[Answer]] = {}
        self.orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.on_stop: Callable[[StopReason], None] = lambda reason: None
        self.on_rescue: Callable[[], None] = lambda: None
        self.is_open = True
        self.main_is_sending = False
        self.after_sending: Callable[[], None] | None = None
        """An interrupt that comes while the main thread sends waits here for the frame's end."""
        os.register_at_fork(after_in_child=self._disown)
        threading.Thread(target=self._listen, name="xla_magic channel", daemon=True).start()

    def send(self, message: Message) -> None:
        if not self.is_open:
            return
        encoded = Frame.of(message).encode()
        is_main = threading.current_thread() is threading.main_thread()
        with self._lock, suppress(ConnectionError):
            self.main_is_sending = is_main
            try:
                self._held.append(encoded)
                if not (self.holds_reports and isinstance(message, _REPORTS)):
                    frames = b"".join(self._held)
                    self._held.clear()
                    self._socket.sendall(frames)
            finally:
                self.main_is_sending = False
        if is_main and self.after_sending:
            deferred = self.after_sending
            self.after_sending = None
            deferred()

    def ask(self, question: Callable[[int], Message]) -> Answer:
        """Send the question made from a new ticket, and wait for its answer."""
        ticket = next(self._tickets)
        if not self.is_open:
            return Answer(ticket, "a rank's child process cannot talk to the notebook")
        answers = self._asking.setdefault(ticket, queue.SimpleQueue())
        try:
            self.send(question(ticket))
            while True:
                with contextlib.suppress(queue.Empty):  # A thread is interrupted only when awake.
                    return answers.get(timeout=0.5)
        finally:
            del self._asking[ticket]

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                match read_frame(self._socket.recv).message():
                    case Where():
                        self._on_where()
                    case SaveAndStop(reason):
                        self.on_stop(reason)
                    case RescueAside():
                        self.on_rescue()
                    case Answer() as answer:
                        if answers := self._asking.get(answer.ticket):
                            answers.put(answer)
                    case order:
                        self.orders.put(order)
        for child in system.children(os.getpid()):  # The agent is gone.
            system.kill_tree(child)
        os.killpg(0, signal.SIGKILL)

    def _disown(self) -> None:
        self.is_open = False
        self._socket.close()
