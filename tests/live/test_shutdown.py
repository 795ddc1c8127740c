"""A script's exit is shortened only where nothing is left to finalize."""

import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Linux only")]

# Each script is checked in a fork of one interpreter, since importing torch takes seconds.
CHECK = """\
import os, sys
from autotune.live.shutdown import inspect_shutdown
for path in sys.argv[1:]:
    if os.fork() == 0:
        exec(compile(open(path).read(), os.path.abspath(path), "exec"), scope := {})
        print(inspect_shutdown().is_quick, flush=True)
        os._exit(0)
    os.wait()
"""
FINISHED = {
    "nothing": "",
    "closed_file": "with open('log', 'w') as log: log.write('a')",
    "text_in_memory": "import io; text = io.StringIO('a')",
    "unstarted_generator": "rows = (row for row in [1])",
    "spent_generator": "rows = (row for row in [1]); list(rows)",
    "suspended_generator": "rows = (row for row in [1, 2]); next(rows)",
    "descriptor_for_reading": "import os; os.open(os.__file__, os.O_RDONLY)",
    "finalizer_that_only_forgets": """
        class Node:
            def __del__(self): self.parent = None
        node = Node()""",
}
UNFINISHED = {
    "open_file": "log = open('log', 'w'); log.write('a')",
    "compressed_file": "import gzip, io; log = gzip.GzipFile(fileobj=io.BytesIO(), mode='w')",
    "replaced_stream": "import sys; out = open(1, 'w', closefd=False)",
    "extensions_file": "import sqlite3; db = sqlite3.connect('db'); db.execute('vacuum')",
    "connection": "import socket; number = socket.create_server(('127.0.0.1', 0)).detach()",
    "generator_with_finally": """
        def read():
            try: yield
            finally: print("closed")
        next(rows := read())""",
    "generator_in_a_with": """
        import contextlib
        def read():
            with contextlib.nullcontext(): yield
        next(rows := read())""",
    "callback": "import weakref; kept = {1}; watch = weakref.ref(kept, lambda _: print('gone'))",
    "inherited_finalizer": """
        class Saver:
            def __del__(self): print("saved")
        class Child(Saver): __slots__ = ()
        saver = Child()""",
    "finalizer_that_sets_a_property": """
        class Saver:
            done = property(None, lambda self, value: print("saved"))
            def __del__(self): self.done = True
        saver = Saver()""",
    "extension_that_reports_leaks": "function = type('nb_func', (), {})()",
    "unhashable_class": """
        class Odd(type): __hash__ = None
        odd = Odd("Kind", (), {})()""",
}
TRAIN = """\
import gc, torch
net = torch.nn.Linear(4, 1)
net(torch.ones(4)).backward()
def main(): pass  # which ties the globals into a cycle
"""
# Registered before autotune's own handler, so that it runs after that.
REPORTING = """\
import atexit, gc
atexit.register(lambda: print("frozen" if gc.get_freeze_count() > 100_000 else "collected"))
from autotune.cli import main
main()
"""


def test_the_exit_is_quick_unless_something_has_work_left(call):
    scripts = FINISHED | UNFINISHED
    for name, text in scripts.items():
        Path(name).write_text(textwrap.dedent(text))
    done = call("-c", CHECK, *scripts, python=True)
    found = dict(zip(scripts, done.stdout.split(), strict=True))
    assert found == {name: str(name in FINISHED) for name in scripts}, done.stderr


def test_a_run_leaves_out_the_collection_and_says_so(call):
    Path("train.py").write_text(TRAIN)
    done = call("-c", REPORTING, "run", "train.py", python=True)
    assert done.stdout == "frozen\n", done.stderr
    assert "Less garbage collection" in done.stderr


def test_a_file_that_the_script_never_closed_is_whole(call):
    Path("train.py").write_text(TRAIN + "log = open('log', 'w')\nlog.write('last')")
    done = call("-c", REPORTING, "run", "train.py", python=True)
    assert (done.stdout, Path("log").read_text()) == ("collected\n", "last"), done.stderr
