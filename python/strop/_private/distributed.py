"""Process groups, and the methods of a module that sharding stands in for."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import VariableTracker, nn_module
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.utils import clip_grad

from strop._private import compatibility
from strop._private.calls import skip_code, with_own_code

Function = TypeVar("Function", bound=Callable[..., Any])

# Methods of a module that an attribute of the instance can stand in for. Hooks would not do: they
# turn off torch's fast paths, run inside compiled code, and follow the module into its copies.
CALL = "_call_impl"
SAVE = "_save_to_state_dict"
LOAD = "_load_from_state_dict"


def outside_dynamo(function: Function) -> Function:
    """A capture ends at a call of it, and never starts in it. What it calls may be captured."""
    skip_code(function.__code__)
    vars(function)["_torchdynamo_disable"] = True
    return function


def call_by_class(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks and `forward`, past whatever stands in for `CALL`."""
    return type(self)._call_impl(self, *args, **kwargs)


skip_code(call_by_class.__code__)
_trampolines: "weakref.WeakValueDictionary[object, FunctionType]" = weakref.WeakValueDictionary()


def trampoline(architecture: object) -> Callable[..., Any]:
    """A copy of `call_by_class` in which a capture may start, as none does in torch's own code."""
    made = with_own_code(call_by_class, f"unit_{abs(hash(architecture)):x}")
    return _trampolines.setdefault(architecture, made)


def has_own_saving(module: nn.Module) -> bool:
    """Whether its `state_dict` may do more than list tensors."""
    kind = type(module)
    return bool(
        kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or getattr(module.state_dict, "__func__", None) is not nn.Module.state_dict
        or module._state_dict_hooks
        or module._state_dict_pre_hooks
    )


def _method_that_takes(module: nn.Module, name: str, *args: Any) -> Callable[..., object] | None:
    if not hasattr(module, name):
        return None
    method: Callable[..., object] = getattr(module, name)
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        return None
    return method


def own_initialiser(module: nn.Module) -> Callable[[], object] | None:
    found = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    return found or _method_that_takes(module, "_init_weights")


def initialiser_of_parts(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """As Hugging Face's and timm's models have."""
    return _method_that_takes(module, "_init_weights", module)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_running_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def timeout_of(group: Any) -> float:
    return float(group._get_backend(torch.device("cpu")).options._timeout.total_seconds())


def takes_cpu_tensors(group: Any) -> bool:
    return any(device.type == "cpu" for device in group._device_types)


def intercept_total_norm(norm: Callable[[list[Tensor], float], Tensor | None]) -> None:
    """Lets `norm` answer first for `get_total_norm`, and so for `clip_grad_norm_`."""
    original: Any = clip_grad._get_total_norm

    @functools.wraps(original)
    def total_norm(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        found = norm(tensors, float(norm_type))
        # The norm of a norm is itself, and torch adds its options and its check.
        return original(tensors if found is None else [found], norm_type, *args, **kwargs)

    clip_grad._get_total_norm = nn.utils.get_total_norm = total_norm


def intercept(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(original, ...)` take the calls of a function or a method of torch's."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, intercepted)


def intercept_muon(wrapper: Callable[..., Any]) -> None:
    """`wrapper(original, parameters, gradients, momenta, **options)` steps a group of them."""
    if (module := sys.modules.get("torch.optim._muon")) is not None:
        intercept(module, "muon", wrapper)


def intercept_unscaling(wrapper: Callable[..., Any]) -> None:
    """`wrapper(original, scaler, optimizer, ...)` gives a flag of overflow for each device."""
    intercept(torch.amp.GradScaler, "_unscale_grads_", wrapper)


def intercept_printing(wrapper: Callable[..., Any]) -> None:
    intercept(torch._tensor_str, "_str", wrapper)


def intercept_initialisers(wrapper: Callable[..., Any]) -> None:
    """Those that look at a tensor's shape before they run an op on it."""
    names = ("kaiming_uniform_", "kaiming_normal_", "orthogonal_", "dirac_", "sparse_")
    for name in (*names, "trunc_normal_", "_calculate_fan_in_and_fan_out"):
        intercept(nn.init, name, wrapper)


@compatibility.or_give_up()
def keep_from_dynamo(reason: Callable[[Tensor], str | None]) -> None:
    """A capture ends before it uses a tensor for which there is a reason."""

    def wrap_tensor(original: Any, builder: Any, tensor: Tensor) -> Any:
        if (text := reason(tensor)) is not None:
            unimplemented(gb_type=text, context="", explanation=text, hints=[])
        return original(builder, tensor)

    intercept(VariableBuilder, "wrap_tensor", wrap_tensor)


@functools.cache
@compatibility.or_give_up()
def hide_idle_overrides(kind: type) -> None:
    """Dynamo traces the class's method in place of an attribute of this kind that `is_idle()`."""
    variable: Any = nn_module.UnspecializedNNModuleVariable

    def is_idle(value: Any) -> bool:
        return isinstance(value, kind) and value.is_idle()  # type: ignore[attr-defined]

    def attribute(original: Any, self: Any, tx: Any, name: str) -> Any:
        if not is_idle(vars(self.value).get(name)):
            return original(self, tx, name)
        find = self.get_source_by_walking_mro
        given = (tx, name) if "tx" in inspect.signature(find).parameters else (name,)
        source = self.source and find(*given)
        function = VariableTracker.build(tx, getattr(type(self.value), name), source, realize=True)
        return VariableTracker.build(tx, functools.partial).call_function(tx, [function, self], {})

    def istype(original: Any, value: Any, kinds: Any) -> bool:
        """Dynamo goes straight to `forward` if `CALL` is a method with torch's function in it."""
        return bool(original(value, kinds)) or (kinds is MethodType and is_idle(value))

    getter = "tp_getattro_impl" if "tp_getattro_impl" in vars(variable) else "var_getattr"
    intercept(variable, getter, attribute)
    intercept(nn_module, "istype", istype)
