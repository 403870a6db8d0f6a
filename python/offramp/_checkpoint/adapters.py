"""A PEFT model's active adapter, and what merging it would do to each weight."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

#: The values of `init_lora_weights` that leave the base's weights as they are.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_UNMERGEABLE_OPTIONS = (
    *("alora_invocation_tokens", "arrow_config", "layer_replication"),
    *("trainable_token_indices", "use_qalora"),
)
_PLAIN_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class UnmergeableError(Exception):
    pass


class Keys(NamedTuple):
    """Those of one tensor in a `state_dict()`. They differ in a module that PEFT has copied."""

    in_base: str
    own: str


class Adapter:
    def __init__(self, model: nn.Module, names: list[str], config: Any) -> None:
        self._model, self._names, self.name = model, names, names[0]
        text = json.dumps(
            config.to_dict() | {"inference_mode": True},
            default=lambda one: sorted(one) if isinstance(one, set) else str(one),
        )
        #: As PEFT would save it.
        self.config: dict[str, Any] = json.loads(text)

    @property
    def base_changed_by(self) -> str | None:
        start = self.config.get("init_lora_weights", True)
        return None if start in _HARMLESS_STARTS else str(start)

    def merged_keys(self, keys: dict[str, Tensor]) -> dict[str, Keys]:
        """By the key that each tensor has once the adapter is merged."""
        found = {}
        for key in keys:
            parts = key.split(".")
            if not any(part.startswith("lora_") or part == "modules_to_save" for part in parts):
                copied = key.replace(".original_module.", f".modules_to_save.{self.name}.")
                plain = (part for part in parts if part not in ("base_layer", "original_module"))
                found[".".join(plain)] = Keys(key, copied if copied in keys else key)
        return found

    def updates(self, state: dict[str, Tensor]) -> list[dict[str, Any]]:
        """What is added to which key. Raises `UnmergeableError` if it is anything but that."""
        if (kind := self.config["peft_type"]) != "LORA":
            raise UnmergeableError(f"it is of the kind {kind}, and only LORA can be merged")
        if len(self._names) > 1:
            raise UnmergeableError(f"several were active: {', '.join(self._names)}")
        for option in filter(self.config.get, _UNMERGEABLE_OPTIONS):
            raise UnmergeableError(f"it has {option}")
        found = []
        layers: dict[str, list[int]] = {}
        for path, layer in self._model.named_modules(remove_duplicate=False):
            if vars(layer).get("merged_adapters"):
                raise UnmergeableError("an adapter was merged into the weights at the save")
            if "lora_alpha" in vars(layer) and self.name in vars(layer).get("scaling", ()):
                for update in self._updates_of(path, layer, state):
                    found.append(update)
                    layers.setdefault(update["key"], []).append(id(layer))
        _check_ties({key: state[key] for _, key in self.merged_keys(state).values()}, layers)
        return found

    def _updates_of(
        self, path: str, layer: Any, state: dict[str, Tensor]
    ) -> Iterator[dict[str, Any]]:
        name, base, inside = self.name, layer, path
        while "base_layer" in dict(base.named_children()):
            base, inside = base.base_layer, f"{inside}.base_layer"
        parameter = vars(layer).get("parameter_name")
        key = f"{inside}.{parameter or 'weight'}"
        # Transformers' Conv1D is a linear layer that is stored transposed.
        is_plain = isinstance(base, _PLAIN_LAYERS) or type(base).__name__ == "Conv1D"
        if not (parameter or is_plain) or getattr(base, "groups", 1) != 1 or key not in state:
            raise UnmergeableError(f"it adapts '{path}', a {type(base).__name__}")
        a, b = f"{path}.lora_A.{name}.weight", f"{path}.lora_B.{name}.weight"
        experts = vars(layer).get("num_experts", 1)
        is_transposed = bool(vars(layer).get("fan_in_fan_out"))
        if experts > 1:
            is_transposed = not vars(layer).get("_did_swap_in_out_features")
        if a not in state:
            a, b = f"{path}.lora_embedding_A.{name}", f"{path}.lora_embedding_B.{name}"
            is_transposed = True
        variant = vars(layer).get("lora_variant", {}).get(name)
        is_dora = type(variant).__name__ == "DoraLinearVariant" and not is_transposed
        if variant is not None and not is_dora:
            kind = "use_dora" if self.config.get("use_dora") else type(variant).__name__
            raise UnmergeableError(f"it has {kind} on '{path}', a {type(base).__name__}")
        update = {"key": key, "a": a, "b": b, "scale": layer.scaling[name], "experts": experts}
        magnitude = f"{path}.lora_magnitude_vector.{name}.weight" if is_dora else None
        yield update | {"is_transposed": is_transposed, "magnitude": magnitude}
        if (bias := f"{path}.lora_B.{name}.bias") in state:
            if f"{inside}.bias" not in state:
                raise UnmergeableError(f"it has lora_bias, and '{path}' has no bias")
            yield update | {"key": f"{inside}.bias", "a": None, "b": bias, "is_transposed": False}


def active_adapter(model: nn.Module) -> Adapter | None:
    if not (configs := getattr(model, "peft_config", None)):
        return None
    active: Any = getattr(model, "active_adapters", list(configs))
    names = [name for name in (active() if callable(active) else active) if name in configs]
    return Adapter(model, names, configs[names[0]]) if names else None


def _check_ties(weights: dict[str, Tensor], layers: dict[str, list[int]]) -> None:
    """`layers` has the ids of those that adapt each key."""
    first_keys: dict[int, str] = {}
    for key, weight in weights.items():
        first = first_keys.setdefault(id(weight), key)
        if len(layers.get(key, ())) > 1:
            raise UnmergeableError(f"it adapts '{key}' twice")
        if layers.get(key) != layers.get(first):
            raise UnmergeableError(
                f"it adapts '{key if key in layers else first}', which is tied to "
                f"'{first if key in layers else key}', so the merged model would not be the one "
                "that was trained"
            )
