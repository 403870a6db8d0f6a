"""Where the micro-batches stand in their accumulation window."""


class Window:
    def __init__(self, length: int) -> None:
        self.length = length
        #: A count of micro-steps at which a window began. A run may be resumed with another length.
        self._origin = 0

    def position(self, micro_steps: int) -> int:
        """How many of them the open window has."""
        return (micro_steps - self._origin) % self.length

    def resume(self, micro_steps: int, position: int) -> None:
        self._origin = micro_steps - min(position, self.length - 1)
