"""Started by the front as `python -m relight.engine CHANNEL KEEPER LIFELINE`, with those inherited descriptors."""

import contextlib
import faulthandler
import gc
import signal
import socket
import sys
from pathlib import Path

from relight.engine.channel import Channel
from relight.engine.lifeline import die_with_front
from relight.errors import StartupError
from relight.messages import Launch, StartupFailed


def main(channel_descriptor: int, keeper_descriptor: int, lifeline: int) -> None:
    # The front decides when to stop, even if a service manager signals every process.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    die_with_front(lifeline)
    faulthandler.enable()
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should pick the engine before the front
        Path("/proc/self/oom_score_adj").write_text("1000")

    from relight.engine.loop import run_forever
    from relight.engine.segments import Keeper
    from relight.engine.startup import build_engine

    channel = Channel(socket.socket(fileno=channel_descriptor))
    while not (messages := channel.receive(timeout=None)):
        pass
    launch = messages[0]
    if len(messages) > 1 or not isinstance(launch, Launch):
        raise RuntimeError("An engine takes one Launch, and nothing else until it is ready.")
    try:
        keeper = Keeper(launch.segments, socket.socket(fileno=keeper_descriptor))
        scheduler, runner, ready = build_engine(launch, keeper, channel.send)
    except StartupError as error:
        channel.send(StartupFailed(str(error)))
        raise SystemExit(1) from None
    gc.freeze()  # what exists now is never garbage, so later collections needn't walk it
    channel.send(ready)
    run_forever(launch.generation, channel, scheduler, runner)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
