"""What `"type": "Muon"` in a config means: Muon for hidden matrices, and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from offramp._base.optimizer_internals import step_without_hooks

#: DeepSpeed's defaults for the two kinds of group.
_MUON = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0}
_ADAM = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}
_NOT_HIDDEN = ("embed", "lm_head")


class MuonWithAuxAdam(Optimizer):
    """It steps only the groups with `use_muon`. The engine's kernel takes the others."""

    def __init__(self, model: nn.Module, params: Iterable[Any], settings: dict[str, Any]) -> None:
        names = {id(parameter): name.lower() for name, parameter in model.named_parameters()}

        def uses_muon(parameter: Tensor) -> bool:
            if (name := names.get(id(parameter))) is None:
                return bool(getattr(parameter, "use_muon", False))
            return parameter.dim() >= 2 and not any(word in name for word in _NOT_HIDDEN)

        params = list(params)
        given = [one for one in params if isinstance(one, dict)]
        given.append({"params": [one for one in params if not isinstance(one, dict)]})
        groups = []
        for group in given:
            members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
            members = list(members)
            for use_muon, label, defaults in ((True, "muon", _MUON), (False, "adam", _ADAM)):
                own = settings | {"lr": settings.get(f"{label}_lr", settings.get("lr"))} | group
                chosen = {key: own[key] for key in defaults if own.get(key) is not None}
                if half := [p for p in members if uses_muon(p) == use_muon]:
                    groups.append(defaults | chosen | {"params": half, "use_muon": use_muon})
        decouples = settings.get("adam_w_mode", True)
        super().__init__(groups, _ADAM | {"use_muon": False, "decoupled_weight_decay": decouples})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group["use_muon"]):
            for parameter in (p for p in group["params"] if p.grad is not None):
                self._step_parameter(parameter, group)

    def _step_parameter(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        tensors = [parameter.detach(), parameter.grad, state["momentum_buffer"]]
        # A convolution's filters make one matrix, and other tensors a stack of them, as of experts.
        rows, columns = (len(parameter), -1) if parameter.dim() == 4 else parameter.shape[-2:]
        columns = parameter.numel() // rows if columns == -1 else columns
        stacks = [tensor.reshape(-1, rows, columns) for tensor in tensors]
        for weights, gradient, momentum in zip(*stacks, strict=True):
            weights.grad = gradient
            muon = torch.optim.Muon(
                [weights], max(group["lr"], 0), group["weight_decay"], group["momentum"]
            )
            muon.state[weights]["momentum_buffer"] = momentum
            step_without_hooks(muon)
        for tensor, stack in zip(tensors[::2], stacks[::2], strict=True):
            tensor.copy_(stack.view(tensor.shape))  # `reshape` may have made a copy.
