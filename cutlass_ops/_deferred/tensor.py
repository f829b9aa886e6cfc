"""A tensor that has a shape at once, and values when it is first read."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}
RESHAPES |= {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default}
ALIASES = {aten.detach.default, aten.alias.default}
COPIES = {aten.clone.default, aten._to_copy.default}

# These look at the memory itself, and so never reach the dispatcher.
_ON_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "apply_"}
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"}
_EXPORTS |= {"__reduce_ex__", "__deepcopy__"}
_NO_MEMORY = (
    "cutlass_ops: these logits are computed on demand, and have no memory of their own. Pass on "
    "logits + 0 instead, or call optimize(model, loss=False)."
)


class Values:
    """They hold no tensor that autograd follows, which would make cycles that nothing collects."""

    def __init__(self, compute: Callable[[str], Tensor], form: Tensor | None) -> None:
        """`compute` takes the name of what reads them. They get the strides of `form`, if any."""
        self._compute: Callable[[str], Tensor] | None = compute
        self._form = form
        self._viewed: Values | None = None

    @staticmethod
    def of(value: Tensor) -> "Values":
        values = Values(lambda _: value, None)
        values._value, values._compute = value, None
        return values

    def viewed_by(self, op: Any, arguments: Any, options: Any) -> "Values":
        view = Values(lambda reader: op(self.read(reader), *arguments, **options), None)
        view._viewed = self
        return view

    def were_read(self) -> bool:
        return self._compute is None or (self._viewed is not None and self._viewed.were_read())

    def read(self, reader: str) -> Tensor:
        if self._compute is not None:
            with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                value, form = self._compute(reader), self._form
                if form is not None and value.stride() != form.stride():
                    value = value.new_empty_strided(value.shape, form.stride()).copy_(value)
            self._value, self._compute = value, None
        return self._value


class _UnlessDynamoMayBreak:
    """A method that Dynamo does not find on an unread tensor, unless it must make one graph. It
    then leaves that tensor's ops to run eagerly, where a loss can still fuse."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, tensor: Any, owner: type) -> Any:
        from torch._dynamo.symbolic_convert import tls

        tracing = getattr(tls, "current_tx", None)
        may_break = tracing is not None and not (tracing.one_graph or tracing.error_on_graph_break)
        if may_break and tensor is not None and not tensor.was_read():
            raise AttributeError(self._method.__name__)
        return self._method.__get__(tensor, owner)


class Deferred(Tensor):
    _form: Tensor
    """A meta tensor with its shape, strides and dtype."""
    _lazy: Values

    @staticmethod
    def __new__(cls: Any, form: Tensor, device: torch.device, values: Values, *others: Any) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=device
        )
        # C++ that takes its address gets an error, not a null pointer.
        with torch._C.DisableTorchFunctionSubclass():
            storage = self.untyped_storage()
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        self._form, self._lazy = form, values
        return self

    def _noted(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """The deferred result of `op(self, *arguments, **options)`, if there is one."""
        raise NotImplementedError

    @classmethod
    def _intercepted(cls, function: Any, arguments: Any, options: dict[str, Any]) -> Tensor | None:
        """The same for one of torch's Python functions, above autograd."""
        return None

    def _form_after(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        form = self._form
        if is_view(op):
            view: Tensor = op(form, *arguments, **options)
            return view
        dtype = options.get("dtype") or form.dtype
        layout = options.get("memory_format") or torch.preserve_format
        if form.is_contiguous() and layout in (torch.preserve_format, torch.contiguous_format):
            # The same, in a tenth of the host's time.
            return torch.empty(form.shape, dtype=dtype, device="meta")
        return torch.empty_like(form, dtype=dtype, memory_format=layout)

    def was_read(self) -> bool:
        return self._lazy.were_read()

    def read(self, reader: str) -> Tensor:
        """Its values, as a plain tensor that autograd does not follow."""
        return self._lazy.read(reader)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return cls._run(function, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    @_disable_dynamo
    def _run(cls, function: Any, args: Any, options: dict[str, Any]) -> Any:
        name, first = getattr(function, "__name__", ""), args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(function, FunctionType):
                function = _dispatching(function)
                if (result := cls._intercepted(function, args, options)) is not None:
                    return result
            if not isinstance(first, Deferred):
                return function(*args, **options)
            if name in _ON_MEMORY or name in _EXPORTS:
                plain = first.read(name)
                if name in _EXPORTS:
                    plain = plain.detach().requires_grad_(first.requires_grad)
                return function(plain, *args[1:], **options)
            is_data = getattr(getattr(function, "__self__", None), "__name__", "") == "data"
            if is_data and name == "__set__":
                return first._set_data(function, args[1])
            # These are the ways out of autograd, but for the forward of a custom function.
            if (is_data or name == "detach") and torch._C._is_fwd_grad_enabled():
                first.read("detach")
            return function(*args, **options)

    def _set_data(self, setter: Any, data: Tensor) -> None:
        value = data.read("data") if isinstance(data, Deferred) else data.detach()
        self.read("data")
        self._lazy = Values.of(value)
        setter(self, Deferred(value, value.device, self._lazy))

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        options = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            first = args[0] if args else None
            if isinstance(first, Deferred) and not first.was_read():
                with torch.inference_mode(False):
                    if (result := first._noted(op, args[1:], options)) is not None:
                        return result
            name = op.overloadpacket.__name__
            given, named = tree_map_only(Deferred, lambda own: own.read(name), (args, options))
            with torch.inference_mode(False) if op.is_view else nullcontext():
                result = op(*given, **named)
            if torch.Tag.inplace_view in op.tags:
                return return_and_correct_aliasing(op, args, options, result)
            return result

    @_UnlessDynamoMayBreak
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """With this, torch.compile takes it for a wrapper of its values, and so reads it."""
        return ["_inner"], None

    @property
    def _inner(self) -> Tensor:
        return self.read("torch.compile")

    @classmethod
    def __tensor_unflatten__(
        cls, tensors: dict[str, Tensor], _: None, shape: Any, strides: Any
    ) -> Any:
        value = tensors["_inner"]
        self = Tensor._make_wrapper_subclass(
            cls, shape, strides, value.storage_offset(), dtype=value.dtype, device=value.device
        )
        self._lazy = Values.of(value)
        return self


@cache
def hide_from_dynamo() -> None:
    """It may trace `__torch_function__` inside a graph, but must not compile it for an eager op."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(vars(Deferred)["__torch_function__"].__func__.__code__)


def is_view(op: Any) -> bool:
    return bool(op.is_view) or op is aten._unsafe_view.default


def _dispatching(function: FunctionType) -> FunctionType:
    """torch.nn.functional names its functions by their globals, and so may give a patch that has
    already run. The function that is running is the one to go on with."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "handle_torch_function":
        frame = frame.f_back
    caller = frame and frame.f_back
    if not caller or caller.f_globals is not vars(F) or caller.f_code is function.__code__:
        return function
    if vars(F).get(caller.f_code.co_name) is not function or function.__globals__ is vars(F):
        return function
    return FunctionType(caller.f_code, vars(F))
