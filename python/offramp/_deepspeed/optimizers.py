"""Lion and Adagrad under DeepSpeed's names, with their arguments and defaults."""

from torch.optim.optimizer import ParamsT

from offramp import optim


class DeepSpeedCPULion(optim.Lion):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)


class FusedLion(optim.Lion):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)
        self.defaults["set_grad_none"] = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)


class DeepSpeedCPUAdagrad(optim.Adagrad):
    def __init__(
        self, model_params: ParamsT, lr: float = 1e-2, eps: float = 1e-10, weight_decay: float = 0
    ) -> None:
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)
