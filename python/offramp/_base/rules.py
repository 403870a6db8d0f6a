"""The optimizers that the engine runs: what each keeps, and how its parameter groups are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from offramp import _native

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    name: str
    #: For each moment's name in a state dict, the engine's field that holds it.
    moments: Mapping[str, str]
    _read: Callable[[Group], _native.Group]
    #: Whether the optimizer's own `step` updates a group, and no kernel of the engine's.
    is_external: Callable[[Group], bool] = lambda _: False

    @property
    def kernel(self) -> str:
        return self.name if self in RULES else ADAM.name

    def read_group(self, group: Group) -> _native.Group:
        """The group's hyperparameters as they are now, checked."""
        if self.is_external(group):  # The engine wants some for every parameter.
            return _native.Group.adam(0.0, (0.0, 0.0), 1.0, 0.0, True, True, False)
        for option in ("amsgrad", "differentiable"):
            if group.get(option):
                raise ValueError(f"Offramp does not implement {self.name} with {option}=True")
        return self._read(group)

    def fresh_moment(self, defaults: Group) -> float:
        """What the moments start from. PyTorch takes it from the optimizer, not from a group."""
        return float(defaults["initial_accumulator_value"]) if self is ADAGRAD else 0.0


def _read_adam(group: Group) -> _native.Group:
    return _native.Group.adam(
        float(group["lr"]),
        _betas(group),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group["decoupled_weight_decay"]),
        bool(group.get("bias_correction", True)),
        bool(group.get("maximize", False)),
    )


def _read_lion(group: Group) -> _native.Group:
    return _native.Group.lion(
        float(group["lr"]),
        _betas(group),
        float(group["weight_decay"]),
        bool(group.get("maximize", False)),
    )


def _read_adagrad(group: Group) -> _native.Group:
    return _native.Group.adagrad(
        float(group["lr"]),
        float(group["lr_decay"]),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group.get("maximize", False)),
    )


def _betas(group: Group) -> tuple[float, float]:
    beta1, beta2 = group["betas"]
    return float(beta1), float(beta2)


ADAM = Rule("Adam", {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}, _read_adam)
LION = Rule("Lion", {"exp_avg": "exp_avg"}, _read_lion)
ADAGRAD = Rule("Adagrad", {"sum": "exp_avg_sq"}, _read_adagrad)
RULES = (ADAM, LION, ADAGRAD)
MUON = Rule("MuonWithAuxAdam", ADAM.moments, _read_adam, lambda group: bool(group["use_muon"]))


def external_rule(name: str) -> Rule:
    return Rule(name, {}, _read_adam, lambda _: True)
