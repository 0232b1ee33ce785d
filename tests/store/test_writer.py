import threading
import weakref

import pytest

from raytrain.store.writer import Writer


def test_jobs_run_in_order_while_the_caller_goes_on():
    writer, gate, done = Writer(), threading.Event(), []
    writer.submit(gate.wait)
    for number in range(50):
        writer.submit(done.append, number)
    assert writer.busy
    assert done == []
    gate.set()
    writer.close()
    assert done == list(range(50))


def test_nothing_runs_after_a_failure():
    writer, done = Writer(), []
    writer.submit(lambda: 1 / 0)
    writer.submit(done.append, "pruned")
    for call in (writer.wait, writer.check, writer.close):
        with pytest.raises(ZeroDivisionError):
            call()
    assert done == []


def test_a_finished_job_lets_go_of_its_snapshot():
    writer, state = Writer(), {1}
    watched = weakref.ref(state)
    writer.submit(len, state)
    del state
    writer.wait()
    assert watched() is None
    writer.close()
