"""The gain of `keep_freed_memory` in a script, which can be measured only once."""

import sys

import pytest

from autotune.live.handlers import ScriptHandlers
from autotune.live.probes.timing import Pace
from autotune.machine import allocator


def paging_s(before, after, faults=0):
    """Return the figure for these pairs of a step's work and its time in the kernel."""
    timings = {False: iter(before), True: iter(after)}

    class Scripted:
        def _pace(self, changes, window_s, most_s):
            yield
            work_s, system_s = next(timings[changes["keep_freed_memory"]])
            return Pace(work_s, 0.0, system_s, 0.0, 0.0, cut_short=False, page_faults=faults)

    steps = ScriptHandlers._measure_paging(Scripted(), {}, 0.1)
    with pytest.raises(StopIteration) as ended:
        while True:
            next(steps)
    return ended.value.value


def test_the_first_steps_of_a_growing_heap_are_not_taken_for_the_rest():
    assert paging_s([(120, 36), (90, 16), (88, 15)], [(85, 4), (78, 0), (79, 0)]) == 10


def test_a_machine_that_gets_faster_meanwhile_gives_no_more_than_the_kernel_took():
    assert paging_s([(120, 2)] * 3, [(80, 0)] * 3) == 2


def test_a_spell_of_slow_page_faults_is_not_taken_for_the_whole_run(monkeypatch):
    monkeypatch.setattr(allocator, "page_fault_s", lambda: 0.003)
    assert paging_s([(105, 65)] * 3, [(38, 0)] * 3, faults=7000) == pytest.approx(21)
    assert paging_s([(52, 18)] * 3, [(38, 0)] * 3, faults=7000) == 14


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for its page faults")
def test_a_page_fault_is_timed_wherever_the_kernel_counts_them():
    before = allocator.page_faults()
    each_s = allocator.page_fault_s()
    is_counted = allocator.page_faults() > before
    assert (0 < each_s < 1) == is_counted
