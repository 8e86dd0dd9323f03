"""The grammar checker, started by the front as `python -m relight.grammar CONTROL LIFELINE`.

A grammar can take any amount of time, memory or stack to compile. So each is tried in a forked child, under limits,
before an engine sees it. Each question comes on a socket of its own, passed over CONTROL; the first is the vocabulary.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from relight.grammar.matchers import Compiler
from relight.grammar.translate import translate
from relight.messages import GRAMMAR_BYTES, GRAMMAR_SECONDS, GrammarSource, Verdict, Vocabulary

_NICENESS = 10  # running streams come first
_WALL_SECONDS = 20 * GRAMMAR_SECONDS


def main(control: int, lifeline: int) -> None:
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):  # the last has the kernel reap the children
        signal.signal(ignored, signal.SIG_IGN)
    questions = _questions(socket.socket(fileno=control), lifeline)
    compiler = Compiler(msgspec.msgpack.decode(next(questions).makefile("rb").read(), type=Vocabulary))
    for question in questions:
        if os.fork() == 0:
            try:
                _limit_self()
                source = msgspec.msgpack.decode(question.makefile("rb").read(), type=GrammarSource)
                question.sendall(msgspec.msgpack.encode(_judge(compiler, source)))
            finally:
                os._exit(0)


def _questions(control: socket.socket, lifeline: int) -> Iterator[socket.socket]:
    poll = select.poll()
    poll.register(control, select.POLLIN)
    poll.register(lifeline, select.POLLIN)
    while lifeline not in dict(poll.poll()) and (descriptors := socket.recv_fds(control, 1, 1)[1]):
        with socket.socket(fileno=descriptors[0]) as question:
            yield question


def _limit_self() -> None:
    os.nice(_NICENESS)
    signal.alarm(_WALL_SECONDS)
    limits = {resource.RLIMIT_CPU: GRAMMAR_SECONDS, resource.RLIMIT_DATA: GRAMMAR_BYTES, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with contextlib.suppress(ValueError):  # it is already lower
            resource.setrlimit(kind, (most, most))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _judge(compiler: Compiler, source: GrammarSource) -> Verdict:
    try:
        grammar = translate(source)
        compiler.compile(grammar)
    except Exception as error:
        return Verdict(error=" ".join(str(error).split())[:500] or type(error).__name__)
    return Verdict(grammar)


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the group that it leads: itself and its children
