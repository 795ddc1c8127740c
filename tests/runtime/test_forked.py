import time

import pytest
from tqdm.auto import tqdm

from autotune.runtime import forked


@pytest.mark.skipif(not forked.AVAILABLE, reason="this system cannot fork")
def test_a_copy_that_is_killed_inside_a_progress_bar_leaves_its_lock_free(tmp_path):
    lock = tqdm.get_lock()

    def draw_a_bar_forever():
        with tqdm.get_lock():
            (tmp_path / "began").touch()
            time.sleep(600)

    copy = forked.Forked(draw_a_bar_forever)
    while not (tmp_path / "began").exists() and not copy.done():
        time.sleep(0.01)
    copy.kill()
    assert (tmp_path / "began").exists() and lock.mp_lock.acquire(timeout=5)
    lock.mp_lock.release()
