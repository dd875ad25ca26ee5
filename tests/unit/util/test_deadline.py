"""The pace of a long wait, on a fake clock."""

from meshcore._util.deadline import Deadline
from support.clock import FakeTime


def test_a_long_wait_is_logged_ever_more_rarely(caplog):
    fake, logged = FakeTime(), []
    deadline = Deadline(600, fake.clock)
    while deadline.remaining:
        deadline.log_waiting(lambda: logged.append(fake.seconds) or "for rank 3")
        fake.sleep(1)
    assert logged == [10, 20, 40, 80, 160, 280, 400, 520]
    assert caplog.messages[1] == "Still waiting, after 20 of 600 s, for rank 3."


def test_backing_off_ends_at_the_deadline():
    fake, pauses = FakeTime(), []
    deadline = Deadline(30, fake.clock)
    while deadline.remaining:
        began = fake.seconds
        deadline.back_off()
        pauses.append(fake.seconds - began)
    assert (pauses[0], round(max(pauses), 6), fake.seconds) == (0.01, 1, 30)
