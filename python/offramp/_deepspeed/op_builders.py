"""`deepspeed.ops.op_builder`. Scripts load an op early, so that only one rank compiles it."""

from collections import defaultdict

from offramp._deepspeed.missing import Missing, missing


class OpBuilder:
    """Of an op whose work Offramp's engine does, which needs no compiler."""

    NAME: str

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> Missing:
        """DeepSpeed's gives the op's C++ functions. Calling one of them raises here."""
        return missing(f"deepspeed.ops.op_builder.{type(self).__name__}().load()")


BUILDERS = {
    name: type(name, (OpBuilder,), {"NAME": op})
    for name, op in {
        "AsyncIOBuilder": "async_io",
        "CPUAdagradBuilder": "cpu_adagrad",
        "CPUAdamBuilder": "cpu_adam",
        "CPULionBuilder": "cpu_lion",
        "FusedAdamBuilder": "fused_adam",
        "FusedLionBuilder": "fused_lion",
    }.items()
}
COMPATIBLE = defaultdict(bool, {vars(builder)["NAME"]: True for builder in BUILDERS.values()})
