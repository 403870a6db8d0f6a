"""Parameters, gradients and state as a script's own optimizer would have them in plain PyTorch: on
the device, with fp32 masters for weights. All are lazy, so each is there only for one operator."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from offramp._base import torch_internals as internals
from offramp._base.host_memory import HostMemory
from offramp._base.tensors import Layout
from offramp._gate.lazy import LazyTensor, Link, Source, freeze
from offramp._gate.off_device import park


class _Copied(Source):
    """Values that are kept in another place or type, and are written back after each operator."""

    def __init__(
        self,
        read: Callable[[], Tensor],
        write: Callable[[Tensor], object],
        like: Tensor,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._read, self._write = read, write
        self._layout, self._dtype, self._device = Layout(like), dtype, device

    def tensor(self, cls: type[LazyTensor] | None = None) -> LazyTensor:
        with torch.inference_mode(False):
            tensor = self._link().tensor(self._layout, cls)
        self._whole = weakref.ref(tensor)
        return tensor

    def read(self) -> Tensor:
        return self._layout.copy(self._read(), self._device, self._dtype)

    def expose(self, raw: bool = False) -> Tensor:
        if raw:
            raise RuntimeError(
                "in a method of your own optimizer other than step, weights and state have no "
                "address. Work on a .clone(), and copy_ the result back"
            )
        return self.read()

    def end_write(self, flat: Tensor) -> None:
        with torch.no_grad():
            self._write(self._layout.shaped(flat))

    def stands_for(self, tensor: LazyTensor) -> bool:
        return tensor is self._whole()

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        """An earlier `.data` keeps the old values, which is how methods swap weights."""
        tensor.check_assignable(value)
        flat = self._layout.copy(value, self._device, self._dtype)
        earlier, tensor.offramp_link = weakref.ref(tensor.offramp_link), self._link()
        freeze(earlier, lambda: park(self.read(), HostMemory.of_latest_engine()))
        self.end_write(flat)

    def _link(self) -> Link:
        return Link(self, self._dtype, self._device, self._layout.elements)


class ShownMaster(LazyTensor):
    """A parameter whose values are its master. All else about it is the parameter's."""

    offramp_parameter: Tensor
    _is_param = True

    @staticmethod
    def of(
        parameter: Tensor, read: Callable[[], Tensor], write: Callable[[Tensor], object]
    ) -> Tensor:
        shown = _Copied(read, write, parameter, torch.float32, parameter.device).tensor(ShownMaster)
        plain: Any = Tensor
        plain.register_post_accumulate_grad_hook(Tensor.requires_grad_(shown), _pass_on)
        vars(shown)["offramp_parameter"] = parameter
        return shown

    @property  # type: ignore[misc]
    def grad(self) -> Tensor | None:  # type: ignore[override]
        if (gradient := self.offramp_parameter.grad) is None:
            return None
        return _shown(gradient, torch.float32, gradient.device)

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return "offramp_parameter" not in vars(self) or self.offramp_parameter.requires_grad

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.offramp_parameter.requires_grad_(mode)
        return self

    def register_hook(self, hook: Any) -> Any:
        return self.offramp_parameter.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.offramp_parameter.register_post_accumulate_grad_hook(hook)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("offramp_"):
            raise AttributeError(name)
        return getattr(self.offramp_parameter, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "offramp_link") or "offramp_parameter" not in vars(self):
            return super().__setattr__(name, value)
        if name == "grad" and value is not None:
            value = value.to(self.offramp_parameter.dtype, copy=True)
        return setattr(self.offramp_parameter, name, value)


def _pass_on(shown: Any) -> None:
    """A method may give a term of the loss, such as a penalty."""
    gradient, parameter = internals.grad_field(shown), shown.offramp_parameter
    internals.set_grad_field(shown, None)
    if gradient is not None and parameter.requires_grad:
        torch.autograd.backward(parameter, gradient.to(parameter.dtype))


def _shown(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if (tensor.dtype, tensor.device) == (dtype, device) or tensor.layout != torch.strided:
        return tensor
    return _Copied(lambda: tensor, tensor.copy_, tensor, dtype, device).tensor()


class ShownEntry(MutableMapping[str, Any]):
    """One parameter's entry of `optimizer.state`, which keeps its tensors on the CPU."""

    def __init__(self, entry: dict[str, Any], device: torch.device) -> None:
        self._entry, self._device = entry, device

    def __getitem__(self, key: str) -> Any:
        if key not in self._entry:
            raise KeyError(key)
        value = self._entry[key]
        is_shown = isinstance(value, Tensor) and key != "step"
        return _shown(value, value.dtype, self._device) if is_shown else value

    def __setitem__(self, key: str, value: Any) -> None:
        source = value.offramp_link.source if isinstance(value, LazyTensor) else None
        if isinstance(source, _Copied):  # A swap is about to overwrite what it stands for.
            value = value.detach().to("cpu", copy=True)
        self._entry[key] = value.cpu() if isinstance(value, Tensor) else value

    def __delitem__(self, key: str) -> None:
        del self._entry[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry)

    def __len__(self) -> int:
        return len(self._entry)

    def copy(self) -> dict[str, Any]:
        return dict(self)


class ShownState(MutableMapping[Any, Any]):
    """`optimizer.state`, by parameters or by the masters that `show` gives for them."""

    def __init__(self, state: MutableMapping[Any, Any], show: Callable[[Tensor], Tensor]) -> None:
        self._state, self._show = state, show

    def __getitem__(self, key: Any) -> Any:
        value = self._state[_parameter_of(key)]
        return ShownEntry(value, key.device) if isinstance(key, Tensor) else value

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Tensor):
            values, entry = dict(value), self[key]
            entry.clear()
            entry.update(values)
        else:
            self._state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state[_parameter_of(key)]

    def __contains__(self, key: object) -> bool:
        return _parameter_of(key) in self._state

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return (self._show(key) if isinstance(key, Tensor) else key for key in self._state)

    def __len__(self) -> int:
        return len(self._state)


def _parameter_of(key: Any) -> Any:
    return key.offramp_parameter if isinstance(key, ShownMaster) else key
