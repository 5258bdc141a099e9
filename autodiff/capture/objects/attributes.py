"""Python's attribute protocol, spelled out so that each step is guarded or recorded."""

from __future__ import annotations

import enum
import functools
import logging
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from autodiff.capture.control.unions import set_or_not, splits, splits_owner
from autodiff.capture.faults import acts_for_user
from autodiff.capture.numbers.proxies import Number, SymComplex
from autodiff.capture.objects import places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import ATOMS, Record, Sealed, is_same
from autodiff.capture.objects.text import Text
from autodiff.capture.origins import is_framework, is_framework_file
from autodiff.capture.tensors.host import FirstStepOnly, Unsupported
from autodiff.capture.tensors.proxy import Proxy
from autodiff.ir import torch_private
from autodiff.ir.builder import builder
from autodiff.ir.torch_private import MODULE_TABLES

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_PROPERTIES = property, enum.property
_FORWARDING = (threading.local, types.MethodType, *weakref.ProxyTypes)  # To another object.
_PLAIN = ATOMS | {tuple, list, dict, set, slice, torch.Size}


@splits
@acts_for_user
def get_attribute(capture: Capture, item: Any, name: str) -> Any:
    cls = type(item)
    if isinstance(item, Text):
        return getattr(item.concrete(), name)
    if name == "__class__":
        return capture.visible_type(item)
    if isinstance(item, Number):
        if not hasattr(item.python_type, name):
            raise AttributeError(f"'{item.python_type.__name__}' has no attribute '{name}'")
        is_symbolic = name.startswith("__") or isinstance(item, SymComplex)
        return getattr(item if is_symbolic else item.specialize(), name)
    if cls in _PLAIN or isinstance(item, (Record, Sealed)):
        return getattr(item, name)
    if isinstance(item, torch.Tensor):
        return _of_tensor(capture, item, name)
    if isinstance(item, types.ModuleType):
        return _of_module(capture, item, name)
    if isinstance(item, enum.Enum) and cls not in capture.own_classes:
        capture.external.fix(item, f"a {cls.__name__}")  # However it was found.
        if name == "value" and places.class_attribute(cls, name) is vars(enum.Enum)[name]:
            name = "_value_"
    if cls is super:
        return _of_super(capture, item, name)
    if isinstance(item, _FORWARDING) and (source := capture.external.source_of(item)):
        code, path = f"getattr({source.code}, {name!r}, MISSING)", f"{source.path}.{name}"
        if cls is not types.MethodType:
            capture.external.refuse_unnoted_read(path)
        if isinstance(value := getattr(item, name, MISSING), (Number, Proxy)):
            raise Unsupported(f"`{path}` is read through a weak proxy after the function set it")
        value = capture.external.track(value, code, path)
        return getattr(item, name) if value is MISSING else value
    if cls is types.MethodType:
        return getattr(item, name)
    custom = places.class_attribute(cls, "__getattribute__")
    try:
        if isinstance(custom, types.FunctionType):
            return capture.call(_special(capture, cls, "__getattribute__"), item, name)
        return default_lookup(capture, item, name)
    except AttributeError:
        if places.class_attribute(cls, "__getattr__") is MISSING:
            raise
    return capture.call(_special(capture, cls, "__getattr__"), item, name)


def _special(capture: Capture, cls: type, name: str) -> Any:
    """A method of the attribute protocol. Only the user's own is worth a guard."""
    method = places.class_attribute(cls, name)
    is_trusted = is_framework(getattr(method, "__module__", None) or "builtins")
    return method if is_trusted else class_member(capture, cls.__mro__, name)


def default_lookup(capture: Capture, item: Any, name: str) -> Any:
    """`object.__getattribute__`."""
    if isinstance(item, type):
        return _of_class(capture, item, name)
    return set_or_not_attribute(capture, item, name, lambda: _of_instance(capture, item, name))


def set_or_not_attribute(capture: Capture, item: Any, name: str, operation: Any) -> Any:
    """`operation()`, both ways if only the run can tell whether the object has this of its own."""
    own = places.instance_dict(item) if capture.external.has_unsure_keys else None
    return set_or_not(capture, own, name, operation) if type(own) is dict else operation()


def _of_instance(capture: Capture, item: Any, name: str) -> Any:
    external, cls = capture.external, type(item)
    if name == "__dict__" and cls.__dictoffset__:
        return external.attributes_of(item)
    member = places.class_attribute(cls, name)
    attributes = external.attributes_of(item)
    if attributes is not None and not _is_data_descriptor(member):
        if member is MISSING and name not in attributes and isinstance(item, nn.Module):
            if places.class_attribute(cls, "__getattr__") is nn.Module.__getattr__:
                return module_lookup(capture, item, name)
        if name in attributes or not _is_framework_method(member):
            value = external.read(attributes, name, capture.in_user_code())
            if value is not MISSING:
                return value
    member = class_member(capture, cls.__mro__, name)
    if member is MISSING:
        raise AttributeError(f"'{cls.__name__}' object has no attribute '{name}'")
    return _bind(capture, member, item, cls, name)


def module_lookup(capture: Capture, module: nn.Module, name: str) -> Any:
    """`nn.Module.__getattr__`. A name is in one table only, so the others need no guard."""
    external = capture.external
    attributes = external.attributes_of(module)
    assert attributes is not None
    for table in MODULE_TABLES:
        if name in attributes.get(table, ()):
            return external.read(_table(capture, module, table), name)
    if external.owns(module):
        external.has(attributes, name)
        for table in MODULE_TABLES:
            external.has(_table(capture, module, table), name)
    raise AttributeError(f"'{type(module).__name__}' object has no attribute '{name}'")


def _table(capture: Capture, module: nn.Module, name: str) -> Any:
    external = capture.external
    attributes: Any = external.attributes_of(module)
    table, source = attributes[name], external.source_of(module)
    if source is not None and not external.owns(table) and id(attributes) not in external.written:
        place: Any = external.place_code(attributes, name, True)
        code = external.guards.bind(place[0], source.path)
        external.register(table, code, source.path + ".")
        return table
    return table if external.owns(table) else external.read(attributes, name)


def class_member(capture: Capture, order: tuple[type, ...], name: str) -> Any:
    """The first class's own entry for `name`, unbound."""
    for owner in order:
        member = owner.__dict__.get(name, MISSING)
        is_older = owner not in capture.own_classes
        is_data = member is not MISSING and not hasattr(type(member), "__get__")
        is_forward = name == "forward" and member is not MISSING  # Even torch's is replaced.
        if is_users_class(capture, owner) or (is_older and (is_data or is_forward)):
            capture.external.fix(owner, owner.__name__)
            member = capture.external.read(owner, name, capture.in_user_code())
        elif is_older and isinstance(member, types.FunctionType):
            capture.external.fix(member, name)
        if member is not MISSING:
            return member
    return MISSING


def is_users_class(capture: Capture, cls: type) -> bool:
    """Whether the class is older than the call, and may be changed between calls."""
    is_trusted = not places.is_python_class(cls) or is_framework(cls.__module__)
    return not is_trusted and cls not in capture.own_classes


def _adopt(capture: Capture, part: Any, cls: type, name: str) -> None:
    """What belongs to a class is as old as the class."""
    if capture.own_classes.isdisjoint(cls.__mro__):
        capture.external.fix(part, name)


def _is_data_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def _is_slot(member: Any, cls: type, name: str) -> bool:
    is_descriptor = isinstance(member, types.MemberDescriptorType)
    return is_descriptor and member is places.slots_of(cls).get(name)


def _is_users_property(member: Any) -> bool:
    """As one that is patched onto `Tensor`, or an `enum.property`."""
    getter = member.fget if type(member) in _PROPERTIES else None
    return isinstance(getter, types.FunctionType) and not is_framework_file(
        getter.__code__.co_filename
    )


def _is_framework_method(member: Any) -> bool:
    if isinstance(member, types.FunctionType):
        return member.__name__ != "forward" and is_framework(member.__module__)
    return isinstance(member, types.MethodDescriptorType)


@acts_for_user
def _bind(capture: Capture, member: Any, item: Any, cls: type, name: str) -> Any:
    """The descriptor protocol. `item` is None for a look-up on the class itself."""
    external, getter = capture.external, places.class_attribute(type(member), "__get__")
    if getter is MISSING:
        return member
    if isinstance(member, (staticmethod, classmethod)):
        _adopt(capture, member.__func__, cls, name)
    elif isinstance(member, functools.cached_property) and item is not None:
        _adopt(capture, member.func, cls, name)
        value = capture.call(member.func, item)
        external.write(external.attributes_of(item), name, value)
        return value
    elif isinstance(getter, types.FunctionType) and (
        item is None or not _is_users_property(member)
    ):
        _adopt(capture, member, cls, name)
        return capture.call(getter, member, item, cls)
    elif item is None:
        pass
    elif isinstance(member, _PROPERTIES) and member.fget is not None:
        _adopt(capture, member.fget, cls, name)
        return capture.call(member.fget, item)
    elif _is_slot(member, cls, name):
        value = external.read(item, name, capture.in_user_code())
        return member.__get__(item) if value is MISSING else value
    elif _is_data_descriptor(member) and (source := external.source_of(item)):
        value = member.__get__(item, cls)
        return external.track(value, f"{source.code}.{name}", f"{source.path}.{name}")
    return member.__get__(item, cls)


def _of_class(capture: Capture, cls: type, name: str) -> Any:
    if name == "__dict__" and is_users_class(capture, cls):
        source = capture.external.fix(cls, cls.__name__)
        return capture.external.track(vars(cls), f"{source.code}.__dict__", f"vars({source.path})")
    meta = places.class_attribute(type(cls), name)
    if _is_data_descriptor(meta) and not isinstance(meta, property):
        return getattr(cls, name)
    member = MISSING if isinstance(meta, property) else class_member(capture, cls.__mro__, name)
    if member is not MISSING:
        return _bind(capture, member, None, cls, name)
    if meta is MISSING:
        raise AttributeError(f"type object '{cls.__name__}' has no attribute '{name}'")
    return _bind(capture, meta, cls, type(cls), name)


def _of_super(capture: Capture, parent: Any, name: str) -> Any:
    item, cls = parent.__self__, parent.__self_class__
    later = cls.__mro__[cls.__mro__.index(parent.__thisclass__) + 1 :]
    member = class_member(capture, later, name)
    if member is MISSING:
        return getattr(parent, name)
    return _bind(capture, member, None if item is cls else item, cls, name)


def _of_module(capture: Capture, module: types.ModuleType, name: str) -> Any:
    external = capture.external
    if name not in vars(module):
        with capture.tracer.suspended():
            value = getattr(module, name)
        code = external.fix(module, module.__name__).code
        return external.track(value, f"{code}.{name}", f"{module.__name__}.{name}")
    is_users = not is_framework_file(vars(module).get("__file__") or "<frozen>")
    return read_global(capture, vars(module), name, dynamic=is_users)


def read_global(capture: Capture, scope: dict[str, Any], name: str, dynamic: bool) -> Any:
    value, external = scope.get(name, MISSING), capture.external
    if is_framework(scope.get("__name__")) and (callable(value) or type(value) is types.ModuleType):
        external.fix(value, name)
        return value
    if not external.owns(scope):
        prefix = "" if scope is capture.main_globals else f"{scope.get('__name__')}."
        external.fix(scope, prefix)
    return external.read(scope, name, dynamic)


@acts_for_user
def _of_tensor(capture: Capture, tensor: torch.Tensor, name: str) -> Any:
    if capture.external.owns(tensor) and places.class_attribute(type(tensor), name) is MISSING:
        value = capture.external.read(capture.external.attributes_of(tensor), name)
        if value is not MISSING:
            return value
    if _is_users_property(member := places.class_attribute(type(tensor), name)):
        return _bind(capture, member, tensor, type(tensor), name)
    return getattr(tensor, name)


@splits_owner
def set_attribute(capture: Capture, item: Any, name: str, value: Any) -> None:
    """Setting `MISSING` deletes."""
    deleting = value is MISSING
    custom = _special(capture, type(item), "__delattr__" if deleting else "__setattr__")
    if isinstance(custom, types.FunctionType) and not isinstance(item, torch.Tensor):
        capture.call(custom, item, name, *([] if deleting else [value]))
    else:
        default_store(capture, item, name, value)


@splits_owner
def default_store(capture: Capture, item: Any, name: str, value: Any = MISSING) -> None:
    """`object.__setattr__` and `object.__delattr__`."""
    external, cls = capture.external, type(item)
    method, values = ("__delete__", ()) if value is MISSING else ("__set__", (value,))
    member = places.class_attribute(cls, name)
    if isinstance(item, (type, types.ModuleType)) and item not in capture.own_classes:
        external.fix(item, item.__name__)
    if isinstance(item, _FORWARDING):
        raise Unsupported(f"setting `{name}` of a {cls.__name__} cannot be replayed")
    if isinstance(item, logging.Filterer) and external.owns(item):  # A logger, or a handler.
        raise Unsupported(f"setting `{name}` must keep its order with what is logged")
    if isinstance(item, type):
        external.write(item, name, value)
    elif _is_slot(member, cls, name):
        external.write(item, name, value)
    elif isinstance(item, torch.Tensor) and name in ("real", "imag") and values:
        getattr(item, name).copy_(value)  # No mode sees torch's own setter.
    elif isinstance(item, torch.Tensor) and _is_data_descriptor(member):
        getattr(member, method)(item, *values)
    elif _is_data_descriptor(member):
        setter = places.class_attribute(type(member), method)
        if isinstance(setter, types.FunctionType):
            _adopt(capture, member, cls, name)
            capture.call(setter, member, item, *values)
        elif isinstance(member, property) and (f := member.fset if values else member.fdel):
            _adopt(capture, f, cls, name)
            capture.call(f, item, *values)
        elif external.owns(item):
            raise Unsupported(f"setting `{name}` of a {cls.__name__} cannot be replayed")
        else:
            setter(member, item, *values)
    else:
        attributes = external.attributes_of(item)
        if attributes is None or (value is MISSING and not external.has(attributes, name)):
            raise AttributeError(f"'{cls.__name__}' object has no attribute '{name}'")
        if isinstance(item, Proxy) and not is_same(attributes.get(name, MISSING), value):
            _require_fresh(capture, item, name)
        external.write(attributes, name, value)


def _require_fresh(capture: Capture, tensor: Proxy, name: str) -> None:
    """A step or an arm hands on the attributes of the tensors that it makes, and of no others."""
    snapshots = capture.external.snapshots
    is_new_view = capture.tracer.is_view(tensor) and tensor._block is builder().block
    if snapshots and snapshots[-1].existed(tensor) and not is_new_view:
        raise FirstStepOnly(f"a loop or a run-time branch changes `{name}` of an older tensor")


def module_store(capture: Capture, module: nn.Module, name: str, value: Any) -> Any:
    """`nn.Module.__setattr__`, where it rebinds a buffer or sets a plain attribute."""
    attributes = vars(module)
    if not attributes.keys() >= {*MODULE_TABLES} or isinstance(
        value, (nn.Parameter, nn.Module, nn.Buffer)
    ):
        return NotImplemented
    parameters, buffers, modules = (_table(capture, module, table) for table in MODULE_TABLES)
    if capture.external.has(parameters, name) or capture.external.has(modules, name):
        return NotImplemented
    if not capture.external.has(buffers, name):
        return default_store(capture, module, name, value)
    hooks = read_global(capture, vars(module_globals), torch_private.BUFFER_HOOKS, False)
    if capture.external.items(hooks) or not (value is None or isinstance(value, torch.Tensor)):
        return NotImplemented
    return capture.external.write(buffers, name, value)
