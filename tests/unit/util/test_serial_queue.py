"""Jobs run in order, whether the queue's thread or the caller takes them."""

import random
import threading
import time

from meshcore._util.serial_queue import SerialQueue


def test_order_under_any_mix_of_waiting_and_not():
    queue, draw, ran, jobs = SerialQueue("test"), random.Random(0), [], []
    for number in range(3000):
        jobs.append(queue.submit(lambda n=number: ran.append((n, threading.get_ident()))))
        chance = draw.random()
        if chance < 0.5:
            queue.run_until(draw.choice(jobs[-3:]))
        elif chance < 0.53:
            assert jobs[-1].ends_within(10)  # Nobody runs it, so the thread must notice it.
        elif chance < 0.533:
            time.sleep(0.04)
    queue.background.stop()
    assert jobs[-1].ends_within(10)
    assert [number for number, _ in ran] == list(range(3000))
    assert len({thread for _, thread in ran}) == 2
