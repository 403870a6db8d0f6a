"""Chooses what each of PyTorch's CUDA operators does on the card. Most run the CPU's kernel."""

import ctypes
import os
import warnings
from ctypes import c_bool, c_int
from enum import IntEnum
from typing import ClassVar

import torch

from simulated_card import _attention, _cuda_only

#: PyTorch's own CUDA code for these launches no kernel, so it runs for real.
_REAL = {
    *("empty", "empty_strided", "_efficientzerotensor", "set_", "resize_", "_resize_output_"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory"),
    "_fused_sdp_choice",
}
#: These take indices, lengths, scalars or sources that are on the CPU.
_TAKE_CPU_TENSORS = {
    *("index", "_index_put_impl_", "index_put", "index_put_", "_ctc_loss", "_ctc_loss_backward"),
    *("_foreach_addcdiv", "_foreach_addcdiv_", "_foreach_addcmul", "_foreach_addcmul_"),
    *("_foreach_copy_", "_foreach_add_.Scalar"),
}
#: These have no entry of their own for CUDA.
_UNLISTED = {
    *("copy_", "convolution", "convolution_backward"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}
#: What the gradient of a sparse embedding needs.
_SPARSE = ("add_.Tensor", "add.Tensor", "add.out", "_coalesce")


class _Product(IntEnum):
    """As in `native/products.h`."""

    NONE = 0
    MATMUL = 1
    MATMUL_WITH_ADDEND = 2
    ATTENTION = 3
    ATTENTION_BACKWARD = 4
    GROUPED = 5


_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm"), _Product.MATMUL),
    **dict.fromkeys(("addmm", "baddbmm"), _Product.MATMUL_WITH_ADDEND),
    "_grouped_mm": _Product.GROUPED,
    "_scaled_dot_product_flash_attention_for_cpu": _Product.ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _Product.ATTENTION_BACKWARD,
}


class _Traits(ctypes.Structure):
    """As in `native/reroute.cpp`."""

    _fields_: ClassVar = [
        ("product", c_int),
        ("is_sparse", c_bool),
        ("takes_cpu_tensors", c_bool),
        ("waits_for_result", c_bool),
        ("is_random", c_bool),
        ("is_copy", c_bool),
        ("is_softmax", c_bool),
        ("is_softmax_backward", c_bool),
        ("has_out_dtype", c_bool),
    ]


_rerouting = ctypes.CDLL(os.environ["SIMULATED_CARD_OPERATORS"])
#: Its kernels stay registered for as long as it lives.
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    replacements = _attention.KERNELS | _cuda_only.KERNELS
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    operators = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    for operator in (operators | _UNLISTED) - replacements.keys():
        if operator.partition(".")[0] not in _REAL:
            _reroute(operator, is_sparse=False)
    for operator in _SPARSE:
        _reroute(operator, is_sparse=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, kernel in replacements.items():
            _library.impl(operator, kernel, "CUDA")
        # Autograd then sees a cell's parts, and needs no fused backward.
        for operator, kernel in _cuda_only.CELLS.items():
            _library.impl(operator, kernel, "AutogradCUDA")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def _reroute(operator: str, is_sparse: bool) -> None:
    name, _, overload = operator.partition(".")
    found = torch._C._get_operation_overload(f"aten::{name}", overload)
    tags = set(found[2])
    depends_on_data = tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    traits = _Traits(
        product=_PRODUCTS.get(name, _Product.NONE),
        is_sparse=is_sparse,
        takes_cpu_tensors=bool({name, operator} & _TAKE_CPU_TENSORS),
        # Indexing has the tag for the sake of masks, but does not wait for integers.
        waits_for_result=bool(depends_on_data) and name != "index",
        is_random=torch.Tag.nondeterministic_seeded in tags and name not in _PRODUCTS,
        is_copy=name == "copy_",
        is_softmax=name in ("_softmax", "_log_softmax"),
        is_softmax_backward=operator in ("_softmax_backward_data", "_log_softmax_backward_data"),
        has_out_dtype=name in _PRODUCTS and overload.startswith("dtype"),
    )
    _rerouting.card_reroute(f"aten::{name}".encode(), overload.encode(), ctypes.byref(traits))
