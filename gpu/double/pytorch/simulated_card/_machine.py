"""The functions of `gpu/double/src/control.rs`, in the library that `on-card` has preloaded."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_ssize_t, c_void_p
from typing import Any, ClassVar


class Access(ctypes.Structure):
    _fields_: ClassVar = [("address", c_void_p), ("bytes", c_size_t), ("writes", c_bool)]


def _function(name: str, result: Any, *parameters: Any) -> Any:
    try:
        function = ctypes.CDLL(None)[f"card_{name}"]
    except AttributeError:
        raise ImportError("simulated_card works only under gpu/double/on-card") from None
    function.restype, function.argtypes = result, parameters
    return function


resize = _function("resize", None, c_size_t)
spill = _function("spill", None, c_bool)
spilled_bytes = _function("spilled_bytes", c_size_t)
limit_pinning = _function("limit_pinning", None, c_size_t)
resident_bytes = _function("resident_bytes", c_size_t)
set_bus = _function("set_bus", None, c_double, c_double)
set_compute = _function("set_compute", None, c_double, c_double, c_double, c_bool)
take_faults = _function("take_faults", c_char_p)
start_trace = _function("start_trace", None)
take_trace = _function("take_trace", c_char_p)
take_wait_sites = _function("take_wait_sites", c_char_p)
ignore_waits = _function("ignore_waits", None, c_char_p, c_ssize_t)
honour_waits = _function("honour_waits", None)
locate = _function("locate", c_void_p, c_void_p, c_size_t)
begin_kernel = _function("begin_kernel", None, c_int, c_void_p)
end_kernel = _function(
    "end_kernel", None, c_int, c_void_p, c_char_p, c_double, ctypes.POINTER(Access), c_size_t
)
