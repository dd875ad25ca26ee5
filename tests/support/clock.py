"""A clock that moves only when the code under test sleeps or waits."""

from meshcore._util.deadline import Clock


class FakeTime:
    def __init__(self):
        self.seconds = 0.0
        self.clock = Clock(lambda: self.seconds, self.sleep, self.wait)

    def sleep(self, seconds):
        self.seconds += seconds

    def wait(self, future, seconds, give_up):
        if not future.done():
            self.sleep(seconds)
        return future.done()
