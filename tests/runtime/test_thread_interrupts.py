"""An interrupt that is meant for a handler's thread is never raised in Yatta's own code."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

from yatta import TaskInterrupted
from yatta._worker import threads
from yatta._worker.streams import StreamWriter


def test_a_generator_that_yields_just_as_it_is_found_to_be_running(monkeypatch):
    began, may_yield, is_sending, may_send, resumed = (Event() for _ in range(5))
    sent = []

    def items():
        began.set()
        may_yield.wait(30)
        yield 1
        resumed.set()
        while True:
            pass

    class Writer(StreamWriter):
        def _send(self, item):
            is_sending.set()
            may_send.wait(30)
            sent.append(item)

    def in_handler_and_then_not(frame):
        monkeypatch.undo()
        assert threads.in_handler(frame)
        may_yield.set()
        return is_sending.wait(30)

    writer = Writer((1, None), None, None)
    call = threads.ThreadCall(writer.write_items, (items(), lambda: None), {})
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(call.run)
        assert began.wait(30)
        monkeypatch.setattr(threads, "in_handler", in_handler_and_then_not)
        was_raised = call.interrupt()
        may_send.set()
        assert not was_raised
        assert resumed.wait(30)
        while not call.interrupt():
            pass
        assert isinstance(outcome.result(30)[1], TaskInterrupted)
    assert sent == [1]
