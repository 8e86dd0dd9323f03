import signal

from relight.front.postmortem import examine

CUT_SHORT = """Fatal Python error: Bus error

Thread 0x00007fdb4e01d6c0 (most recent call first):
  File "/relight/engine/runner.py", line 7 in forward
  File "<frozen importlib._bootstrap>"Fatal Python error: Segmentation fault
"""


def test_a_fault_while_the_stack_is_printed_does_not_hide_the_first():
    death = examine(-signal.SIGSEGV, CUT_SHORT, kernel_killed_something=False, operation=None)
    assert (death.cause, death.stack) == ("SIGBUS (Bus error)", ["forward (engine/runner.py:7)"])
