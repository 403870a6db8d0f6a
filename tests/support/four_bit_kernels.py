"""The 4-bit kernels of bitsandbytes for the simulated card, which cannot run the compiled ones.

Like those, they get raw addresses on the current stream. The CPU's kernels compute the results.
"""

from functools import cache, partial

import bitsandbytes  # noqa: F401
import torch

from conftest import simulated_card

OPERATORS = torch.ops.bitsandbytes


def _launch(name, *arguments):
    def read(tensor):
        (seen,) = simulated_card.kernel(name, reads=[(tensor.data_ptr(), tensor.nbytes)])
        return torch.frombuffer(bytearray(seen), dtype=tensor.dtype).view(tensor.shape)

    def write(values):
        result = torch.empty_like(values, device=arguments[0].device)
        content = values.view(-1).view(torch.uint8).numpy().tobytes()
        simulated_card.kernel(name, writes=[(result.data_ptr(), content)])
        return result

    with torch.device("cpu"):
        given = [read(one.contiguous()) if torch.is_tensor(one) else one for one in arguments]
        results = getattr(OPERATORS, name).default(*given)
    return write(results) if torch.is_tensor(results) else tuple(map(write, results))


def _multiply(inputs, codes, shape, scales, block, kind, bias=None, *nested):
    if nested and nested[0] is not None:
        scale_codes, table, offset = nested
        scales = OPERATORS.dequantize_blockwise(scale_codes, scales, table, 256, torch.float32)
        scales = scales + offset
    weight = OPERATORS.dequantize_4bit(codes, scales, block, kind, shape, inputs.dtype)
    return torch.nn.functional.linear(inputs, weight, bias)


@cache
def install():
    """It does nothing on a real GPU. They last as long as its result."""
    library = torch.library.Library("bitsandbytes", "IMPL")
    if simulated_card:
        names = ["quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"]
        kernels = {name: partial(_launch, name) for name in names} | {"gemm_4bit": _multiply}
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA", allow_override=True)
    return library
