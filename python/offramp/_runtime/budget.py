"""Fits a new engine into the job's budget, which all engines of the process share."""

from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from offramp import _native
from offramp._base import card
from offramp._base.calls import ask
from offramp._base.config import Config
from offramp._base.device_plan import DevicePlan, ModelBytes, plan_device
from offramp._base.heap import collect_dropped_engines
from offramp._base.host_memory import HostMemory
from offramp._gate.lazy import LazyTensor
from offramp._gate.model import dtype_after_cast, is_waiting
from offramp._params.cache import Tenant, cache_of
from offramp._params.connection import Connection
from offramp._params.weights import WeightSet
from offramp._passes.outline import largest_block_bytes
from offramp._ranks.group import Ranks


class Budget:
    """Making one refuses, on every rank, a model that the GPU cannot hold. It changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        managed: dict[str, Tensor],
        trained: dict[str, Tensor],
        config: Config,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._config, self._device, self._ranks = config, device, ranks
        ids = {id(parameter) for parameter in managed.values()}
        rest = [
            tensor
            for tensor in chain(model.parameters(), model.buffers())
            if id(tensor) not in ids and (is_waiting(tensor) or not isinstance(tensor, LazyTensor))
        ]
        sizes = [self._size_bytes(parameter) for parameter in managed.values()]
        self._model = ModelBytes(
            weights=sum(sizes),
            element=min((self._dtype(p).itemsize for p in managed.values()), default=4),
            largest_weight=max(sizes, default=0),
            largest_gradient=max(map(self._size_bytes, trained.values()), default=0),
            largest_layer=largest_block_bytes(model, self._size_bytes),
            rest=sum(map(self._size_bytes, rest)),
        )
        self.memory = HostMemory(
            config.host_memory_bytes,
            config.swap_folder,
            sum(sizes),
            len(ranks.mates),
            config.state_folders,
            config.is_implied,
        )
        self._cache = cache_of(device)
        self._share = self._cache.share_of(config.cache_bound)
        self._room_bytes: int | None = None
        if device.type == "cuda":
            tensors = [*managed.values(), *rest]
            # The least, so that all ranks plan alike.
            self._room_bytes = min(ranks.together(lambda: self._measure_room(tensors)))
            ranks.together(lambda: self._check_fit(rest if config.streams_weights else tensors))

    def admit(self, connection: Connection) -> WeightSet:
        """Enters a started engine in the budget."""
        stats = ask(connection.native, "stats")
        spills_on_cpu = self._device.type == "cpu" and not stats["keeps_weights_resident"]
        plan = self._plan(spills_on_cpu, self._cache.resident_bytes(self._share))
        if plan.cache_bytes is not None and self._plan(spills_on_cpu).cache_bytes is None:
            collect_dropped_engines()  # One that the script has dropped counts until then.
            plan = self._plan(spills_on_cpu, self._cache.resident_bytes(self._share))
        # A GPU's bus must have work while whole layers compute. The CPU would only push its
        # weights out of its own caches.
        ahead_bytes = self._config.prefetch_parameters * plan.model.element
        ahead_bytes = plan.floor_bytes if self._device.type == "cuda" else ahead_bytes
        self._cache.admit(tenant := Tenant(connection, self._share, plan, ahead_bytes))
        self.memory.claim(connection, 0 if self._config.job else stats["host_bytes"])
        return WeightSet(connection, self._cache, tenant, self.memory)

    def _plan(self, spills_on_cpu: bool = False, resident_bytes: int = 0) -> DevicePlan:
        resolved, ranks = self._config.resolved, self._ranks.size
        return plan_device(
            resolved, self._model, self._room_bytes, ranks, spills_on_cpu, resident_bytes
        )

    def _measure_room(self, tensors: list[Tensor]) -> int:
        own_bytes = sum(tensor.nbytes for tensor in tensors if self._is_on_device(tensor))
        self._room_bytes = card.room_bytes(self._device) + own_bytes + self._cache.held_bytes()
        if not self._plan().fits:
            collect_dropped_engines()
        return card.room_bytes(self._device) + own_bytes + self._cache.held_bytes()

    def _check_fit(self, staying: list[Tensor]) -> None:
        plan = self._plan()
        sizes = [self._size_bytes(tensor) for tensor in staying if not self._is_on_device(tensor)]
        if not plan.fits or not self._can_allocate(sizes):
            raise ValueError(plan.refusal)

    def _can_allocate(self, sizes: list[int]) -> bool:
        """The allocator rounds up, so only trying tells whether a tight model fits."""
        try:
            self._cache.allocate(
                lambda: [torch.UntypedStorage(n, device=self._device) for n in sizes]
            )
        except torch.OutOfMemoryError:
            return False
        return True

    def _is_on_device(self, tensor: Tensor) -> bool:
        is_real = not isinstance(tensor, LazyTensor) and tensor.layout == torch.strided
        return is_real and tensor.device == self._device

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        is_parameter = isinstance(tensor, nn.Parameter)
        precision = self._config.precision if is_parameter else self._config.buffer_dtype
        return dtype_after_cast(tensor, precision)

    def _size_bytes(self, tensor: Tensor) -> int:
        return tensor.numel() * self._dtype(tensor).itemsize * (tensor.layout == torch.strided)


def readmit(
    weights: WeightSet, config: Config, successor: _native.Engine, sizes: list[tuple[int, bool]]
) -> None:
    """Gives an engine's place in the budget to one that trains more, with the bytes of each weight
    and whether it is trained. Weights that have stayed on the device go on staying there."""
    connection, plan, stats = weights.connection, weights.plan, ask(successor, "stats")
    is_in_place = connection.device.type == "cpu" and plan.cache_bytes is None
    if is_in_place and not stats["keeps_weights_resident"]:
        remedy = "Freeze" if config.is_implied else "Raise offramp.host_memory, or freeze"
        raise ValueError(
            "with the parameters that have begun to train, the weights no longer fit in RAM. "
            f"{remedy} parameters only after offramp.initialize"
        )
    model = plan.model._replace(
        weights=sum(size for size, _ in sizes),
        largest_weight=max(size for size, _ in sizes),
        largest_gradient=max(size for size, is_trained in sizes if is_trained),
    )
    if plan.cache_bytes is None:  # The added ones were there already.
        model = model._replace(rest=max(model.rest - (model.weights - plan.model.weights), 0))
    resolved, stays = config.resolved, plan.cache_bytes is None
    grown = plan_device(resolved, model, plan.room_bytes, connection.ranks.size, stays=stays)
    kept = ("cache_bytes", "shared_bytes", "floor_bytes", "gradient_bytes_in_flight")
    weights.tenant.plan = replace(grown, **{name: getattr(plan, name) for name in kept})
    weights.cache.admit(weights.tenant)
    weights.memory.claim(connection, stats["host_bytes"])
