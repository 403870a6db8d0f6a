"""The origin of a model whose checkpoint does not say: DeepSpeed's, or one of version 1.

The model is built again from its config, without weights, and described as a save would.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from offramp._checkpoint.description import describe_origin

_CLASSES_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def describe(saved: dict[str, Any], base: Path | None) -> dict[str, Any]:
    """The `origin` and `adapter` for the manifest's model `saved`. An adapter needs its `base`."""
    with torch.device("meta"):
        if adapter := saved.get("adapter"):
            model = _with_adapter(adapter["name"], adapter["config"], base)
        else:
            options = json.loads(json.dumps(saved["config"]), object_hook=_float)
            model = _build(transformers.AutoConfig.for_model(**options), None)
    state = model.state_dict()
    for tensor in saved["tensors"]:
        for key in tensor["keys"]:
            if key not in state or list(state[key].shape) != tensor["shape"]:
                raise ValueError(f"its config gives no '{key}' of the shape {tensor['shape']}")
    described = describe_origin(model)
    described["origin"]["generation_config"] = None  # That of a new model is not the run's.
    return described


def _with_adapter(name: str, options: dict[str, Any], base: Path | None) -> nn.Module:
    import peft

    if base is None:
        source = options.get("base_model_name_or_path") or "it has no name"
        raise ValueError(
            f"its base ({source}) is neither a folder nor in the Hub's cache. Name it with --base"
        )
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    named = (options.get("auto_mapping") or {}).get("base_model_class")
    model: Any = _build(config, named or _CLASSES_BY_TASK.get(options.get("task_type", "")))
    # Other ways to start need the weights' values.
    adapter = peft.PeftConfig.from_peft_type(**options | {"init_lora_weights": False})
    wrapped: Any = peft.get_peft_model(model, adapter, name)
    wrapped.peft_config[name].init_lora_weights = options.get("init_lora_weights", True)
    return wrapped  # type: ignore[no-any-return]


def _build(config: Any, name: str | None) -> nn.Module:
    name = name or next(iter(config.architectures or ()), "AutoModel")
    kind = getattr(transformers, name)
    return kind.from_config(config) if name.startswith("Auto") else kind(config)  # type: ignore[no-any-return]


def _float(entry: dict[str, Any]) -> Any:
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
