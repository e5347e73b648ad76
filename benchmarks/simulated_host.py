"""Stands for ssh, an agent and its ranks. A cell is a number: the events that each rank sends."""

import re
import sys

from xla_magic.client.environment import capture
from xla_magic.controller.hosts import transports
from xla_magic.machine import facts
from xla_magic.protocol import events, hosts, ranks
from xla_magic.protocol.messages import Message
from xla_magic.protocol.wire import AGENT, Frame, read_frame


def send(message: Message, topic: int, slot: int = AGENT) -> None:
    sys.stdout.buffer.write(Frame.of(message, topic, slot).encode())


def run_cell(count: int, topic: int, slots: range) -> None:
    for slot in slots:
        send(ranks.Reached(ranks.Stage.RUNNING), topic, slot)
    for step in range(count // 3):
        for slot in slots:
            send(events.Output(b"step %d\n" % step), topic, slot)
            send(events.Logged({"loss": [1 / (step + 1)]}), topic, slot)
            send(events.Pulse([events.Bar("train", step, count // 3, 1.0)]), topic, slot)
    for slot in slots:
        send(ranks.Finished({}), topic, slot)
        send(ranks.Idle([]), topic, slot)


def main() -> None:
    stdin, slots = sys.stdin.buffer, range(0)
    sys.stdout.buffer.write(transports.ssh("any", capture()).greeting)
    sys.stdout.buffer.flush()
    stdin.readline()
    stdin.read(int(re.findall(rb"len\(data\) < (\d+)", stdin.readline())[0]))
    while True:
        frame = read_frame(stdin.read)
        match message := frame.message():
            case hosts.Ping():
                send(message, 0)
            case hosts.Probe():
                send(facts.gather(capture()), frame.topic)
                send(hosts.Reply(), frame.topic)
            case hosts.Hold():
                send(hosts.Reply(), frame.topic)
            case hosts.Start(_, plans):
                slots = range(len(plans))
                for slot, plan in enumerate(plans):
                    send(hosts.Started(1), frame.topic, slot)
                    send(ranks.Opened(plan.rank or 0, 1), frame.topic, slot)
            case ranks.Job(cell=ranks.Source(text=source)):
                run_cell(int(source.split()[-1]), frame.topic, slots)
            case ranks.Release():
                for slot in slots:
                    send(ranks.Leaving(), frame.topic, slot)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
