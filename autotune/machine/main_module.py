"""Tells whether a process that starts by spawn could import the script without training."""

import ast
import sys
import threading
from pathlib import Path

from autotune.machine.thread_stack import stack_of

GUARD_ADVICE = 'Move the training code under `if __name__ == "__main__":`.'
NO_GUARD = (
    "workers start here by importing your script again, and it has no `__main__` guard. "
    + GUARD_ADVICE.rstrip(".")
)


def is_guarded() -> bool:
    """Return whether importing the script again would stay out of the call that it is in now."""
    main = sys.modules["__main__"]
    script = Path(getattr(main, "__file__", None) or "")
    if getattr(main.__spec__, "name", "").endswith("__main__") or not script.is_file():
        return True  # neither a package's `__main__` nor a notebook is imported again
    for code, line, _ in stack_of(threading.main_thread().ident or 0):
        if code.co_name == "<module>" and Path(code.co_filename).resolve() == script.resolve():
            return any(
                isinstance(node, ast.If)
                and "__main__" in ast.unparse(node.test)
                and node.lineno <= line <= (node.end_lineno or line)
                for node in ast.walk(ast.parse(script.read_bytes()))
            )
    return True
