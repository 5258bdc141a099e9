"""Ctrl-C and forks, while compiled code runs and while it is made."""

import gc
import os
import signal
import threading

import pytest
import torch

import autodiff


def counted(x, n, m):
    for _ in range(n):
        x = x * 0.5
        for _ in range(m):
            x = x.sin() + 0.1
    return x


def inner_while(x, n, m):
    for _ in range(n):
        t = torch.zeros((), dtype=torch.int64)
        while t < m:
            x, t = x.sin() + 0.1, t + 1
    return x


@pytest.mark.parametrize(("function", "size"), [(counted, 4), (inner_while, 4), (counted, 40_000)])
def test_ctrl_c_stops_a_nest_that_was_compiled_for_few_steps(function, size):
    x, compiled = torch.rand(size), autodiff.jit(function, strict=True)
    for n in (5, 7):
        torch.testing.assert_close(compiled(x, n, n + 1), function(x, n, n + 1))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        compiled(x, 10**6, 10**6)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_compiles_can_compile():
    started, stop = threading.Event(), threading.Event()

    def keep_compiling():
        while not stop.is_set():
            started.set()
            x = torch.rand(3, requires_grad=True)
            autodiff.jit(counted)(x, 5, 6).sum().backward()

    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        for _ in range(3):
            started.clear()
            started.wait()
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(60)
                    result = autodiff.jit(lambda x: x * 2, strict=True)(torch.ones(3))
                    status = int(not gc.isenabled() or result.tolist() != [2, 2, 2])
                finally:
                    os._exit(status)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    finally:
        stop.set()
        thread.join()
