"""`Updates`: tells whether a step has ended with gradients that no optimizer has applied yet."""

from torch.optim.optimizer import register_optimizer_step_post_hook

#: An optimizer that seems idle for longer is taken to run unseen, as in a CUDA graph.
_MAX_ACCUMULATION = 128


class Updates:
    """Gradients are in no `state_dict`, so a snapshot must not fall inside their accumulation."""

    def __init__(self) -> None:
        #: Whether the script is known to have an optimizer.
        self.is_expected = False
        self._has_stepped = False
        self._idle_steps = 0
        self._hook = register_optimizer_step_post_hook(self._note_update)

    def end_step(self) -> None:
        self.is_expected |= self._has_stepped
        self._idle_steps = 0 if self._has_stepped else self._idle_steps + 1
        self._has_stepped = False

    @property
    def are_pending(self) -> bool:
        return self.is_expected and 0 < self._idle_steps < _MAX_ACCUMULATION

    def close(self) -> None:
        self._hook.remove()

    def _note_update(self, *arguments: object) -> None:
        self._has_stepped = True  # It reads nothing, so that compiled code needs no guard for it.
