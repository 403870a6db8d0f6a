"""`offramp.optim.Adam` under DeepSpeed's two names, with their arguments and defaults."""

from torch.optim.optimizer import ParamsT

from offramp import optim
from offramp._base.log import logger

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class DeepSpeedCPUAdam(optim.Adam):
    """Decays as AdamW does, unless `adamw_mode` is false."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            logger.info("the config's offramp.moments takes the place of fp32_optimizer_states")
        super().__init__(
            model_params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adamw_mode
        )
        _add_default(self, "bias_correction", bias_correction)


class FusedAdam(optim.Adam):
    """The same update as `DeepSpeedCPUAdam`, and on the CPU too."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode
        )
        _add_default(self, "bias_correction", bias_correction)
        self.defaults["set_grad_none"] = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)


def _add_default(optimizer: optim.Adam, key: str, value: object) -> None:
    optimizer.defaults[key] = value
    for group in optimizer.param_groups:
        group.setdefault(key, value)
