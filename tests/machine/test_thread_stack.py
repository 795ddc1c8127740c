"""Reading the stack of another thread, which must not notice."""

import subprocess
import sys
import threading

from autotune.machine.thread_stack import stack_of

WATCHED = """
import sys, threading, time
from autotune.machine.thread_stack import stack_of

class Guard:
    def __del__(self):
        alive.pop()

def guarded():
    guard = Guard()
    alive.append(None)
    time.sleep(0)

def watch():
    while len(looks) < 300:
        looks.append(stack_of(threading.main_thread().ident))

def audit(event, arguments):
    if event == "object.__getattr__":
        time.sleep(0)  # which lets the other thread run

alive = []
looks = []
late = 0
sys.addaudithook(audit)
sys.setswitchinterval(1e-6)
watcher = threading.Thread(target=watch)
watcher.start()
while watcher.is_alive():
    guarded()
    late += bool(alive)
print(late, len(looks))
"""


def test_the_stack_is_that_threads_from_the_innermost_call_outwards():
    def inner():
        arrived.set()
        done.wait()

    arrived = threading.Event()
    done = threading.Event()
    thread = threading.Thread(target=lambda: inner())
    thread.start()
    arrived.wait()
    stack = stack_of(thread.ident)
    done.set()
    thread.join()
    ours = [(code, line) for code, line, module in stack if module == __name__]
    assert [code.co_name for code, _ in ours] == ["inner", "<lambda>"]
    assert ours[1][1] == ours[1][0].co_firstlineno
    assert stack[-1][2] == "threading"


def test_a_thread_that_does_not_exist_has_no_stack():
    assert stack_of(0) == ()


def test_a_functions_variables_die_when_it_returns_while_another_thread_looks():
    command = [sys.executable, "-c", WATCHED]
    assert subprocess.check_output(command, text=True).split() == ["0", "300"]
