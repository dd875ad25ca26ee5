"""`StepCounter`: counts training steps from the steps of all optimizers."""


class StepCounter:
    """A step of training ends when an optimizer steps that has already stepped in this one."""

    def __init__(self) -> None:
        self.count = 0
        self._stepped: set[int] = set()
        self._is_in_step = False

    def begin(self) -> None:
        self._is_in_step = True

    def end(self, optimizer: int) -> None:
        """Only the innermost counts of optimizers that call one another, or their base class."""
        if not self._is_in_step:
            return
        self._is_in_step = False
        if optimizer in self._stepped or not self._stepped:
            self.count += 1
            self._stepped.clear()
        self._stepped.add(optimizer)
