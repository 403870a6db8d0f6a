"""One managed parameter: its weights, its gradient and its optimizer state."""

import torch
from torch import Tensor

from offramp._gradients import GradientSlot
from offramp._shared import Shared
from offramp._tensors import Layout, span
from offramp._weights import slot_class


class Slot:
    def __init__(
        self,
        shared: Shared,
        index: int,
        name: str,
        parameter: Tensor,
        dtype: torch.dtype,
        gradient_dtype: torch.dtype | None,
    ) -> None:
        self.index, self.name, self.parameter = index, name, parameter
        self._shared, self._layout = shared, Layout(parameter)
        gradient = parameter.grad
        self.weights = slot_class(shared.device)(shared, index, parameter, self._layout, dtype)
        self.gradient = GradientSlot(
            shared, index, parameter, self._layout, gradient_dtype or dtype
        )
        if gradient is not None:
            self.gradient.replace(gradient.to(dtype))

    def read_state(self, field: str) -> Tensor:
        """A copy of "master", "exp_avg" or "exp_avg_sq", on the CPU."""
        self._settle()
        flat = torch.empty(self._layout.elements, dtype=torch.float32, device="cpu")
        self._shared.native.read(self.index, field, span(flat))
        return self._layout.shaped(flat)

    def write_state(self, field: str, values: Tensor) -> None:
        if values.shape != self._layout.shape:
            raise ValueError(
                f"'{self.name}' has shape {tuple(self._layout.shape)}, "
                f"but its {field} has {tuple(values.shape)}"
            )
        flat = self._layout.copy(values, "cpu", torch.float32)
        self._settle()
        if self._shared.device.type == "cuda":
            torch.cuda.current_stream(self._shared.device).synchronize()
        self._shared.native.write(self.index, field, span(flat))

    def release(self, keep_gradient: bool) -> None:
        self.gradient.remove_hooks()
        gradient = self.parameter.grad if keep_gradient else None
        gradient = None if gradient is None else gradient.detach().clone()
        if keep_gradient:
            self.gradient.let_go()
        self.weights.release()
        self.parameter.grad = gradient

    def _settle(self) -> None:
        self.weights.read()
        self.weights.commit()
