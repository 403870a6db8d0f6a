"""The names under `deepspeed` that Offramp lacks. Scripts import many that they never use."""

from abc import ABCMeta
from typing import Any, NoReturn


def explain(name: str) -> str:
    return f"Offramp stands in for DeepSpeed in this process, and does not have {name}"


class Missing(ABCMeta):
    """Such a name. It may be a module, a class or a function, so it can be imported from, derived
    from and given to `isinstance`. Calling it raises."""

    __missing_name__: str

    def __getattr__(cls, name: str) -> "Missing":
        if name.startswith("_") and name.endswith("_"):  # Protocols look for these.
            raise AttributeError(explain(f"{cls.__missing_name__}.{name}"))
        return missing(f"{cls.__missing_name__}.{name}")

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(explain(cls.__missing_name__))

    def __repr__(cls) -> str:
        return f"<{cls.__missing_name__}, which Offramp does not have>"


def missing(name: str) -> Missing:
    return Missing(name, (), {"__missing_name__": name})
