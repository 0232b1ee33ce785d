import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain.cluster.signals import Signals


def handlers():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_only_noted_and_the_old_handlers_come_back(number):
    before = handlers()
    with Signals() as signals:
        assert signals.received is None
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)
        assert signals.received == number
    assert handlers() == before


def test_nothing_changes_off_the_main_thread():
    def inside():
        with Signals():
            return handlers()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(inside).result() == handlers()


def test_a_second_ctrl_c_exits_at_once_but_the_echo_of_the_first_does_not():
    script = """
import signal
from raytrain.cluster import signals
with signals.Signals():
    for signals.SAME_PRESS_SECONDS in (60, 60, -1):
        signal.raise_signal(signal.SIGINT)
        print("alive", flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "alive\nalive\n")
    assert "Traceback" not in done.stderr
