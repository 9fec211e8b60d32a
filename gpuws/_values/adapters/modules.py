"""PyTorch modules and optimizers: their hooks, and the methods and classes that PyTorch patches."""

import functools
import importlib
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from types import MethodType
from typing import Any

from ... import _origins as origins
from ..._process import identity
from ..pickling import PROTOCOL, Reduction, Traversal, has_default_reduction, new_instance, rebuilder, with_attributes

COMPILED = "compile()"  # What is left out of a module that was compiled in place.

_PARAMETRIZE = "torch.nn.utils.parametrize"
_WEIGHT_TABLES = ("_modules", "_parameters", "_buffers")
_TABLES = (*_WEIGHT_TABLES, "_non_persistent_buffers_set")
_SET_BY_SCALER = ("grad_scale", "found_inf")  # On a fused optimizer, for the length of one step.
_HOOK_OPTIONS = ("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs")


def is_module_type(kind: type) -> bool:
    return issubclass(kind, origins.library_class("torch.nn", "Module"))


def is_module(value: object) -> bool:
    return is_module_type(type(value))


def is_trainer(value: object) -> bool:
    """Of Hugging Face's Transformers, or of Lightning."""
    homes = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning")
    return any(issubclass(type(value), origins.library_class(home, "Trainer")) for home in homes)


def is_optimizer_type(kind: type) -> bool:
    return issubclass(kind, origins.library_class("torch.optim", "Optimizer"))


def is_optimizer(value: object) -> bool:
    return is_optimizer_type(type(value))


def is_trained_type(kind: type) -> bool:
    """A module, an optimizer or a parameter. Training relies on which object each of these is."""
    parameter = origins.library_class("torch.nn", "Parameter")
    return is_module_type(kind) or is_optimizer_type(kind) or issubclass(kind, parameter)


def set_eval_mode(found: list[Any]) -> None:
    """`found` are all the modules of a value. Each outermost one sees to its own, as it may override `train`."""
    inner = {id(child) for module in found for child in module._modules.values()}
    for module in found:
        if id(module) not in inner:
            module.eval()


def is_parametrized(kind: type) -> bool:
    """Whether PyTorch made this class for one module, to put properties in the place of its weights."""
    return kind.__module__ == _PARAMETRIZE and kind.__name__.startswith("Parametrized")


def hook_tables(attributes: dict[str, Any]) -> Iterator[str]:
    """The names of the attributes that map handle numbers to hooks or to their options."""
    for name, value in attributes.items():
        if type(value) is OrderedDict and (name.endswith("_hooks") or name in _HOOK_OPTIONS):
            yield name


def own_tables(owner: object) -> list[object]:
    """The containers that are the inner workings of a module or an optimizer, which nothing else holds."""
    attributes = vars(owner)
    tables = [value for value in attributes.values() if type(value) is OrderedDict and value]
    hooks = [attributes[name] for name in hook_tables(attributes)] if tables else []
    return [*hooks, *(attributes[name] for name in _TABLES if name in attributes)]


def has_own_getstate(kind: type) -> bool:
    definer = next(base for base in kind.__mro__ if "__getstate__" in vars(base))
    return definer is not object and definer.__module__.partition(".")[0] != "torch"


def _storable_state(owner: Any, attributes: dict[str, Any], traversal: Traversal) -> tuple[dict[str, Any], str]:
    """The attributes without the hooks and wrapped methods that cannot be pickled, and the names of empty tables.

    Most of a module's attributes are empty tables of hooks. Pickling each would take longer than all the rest.
    """
    kept, empty, has_hooks = {}, [], False
    for name, value in attributes.items():
        if type(value) is OrderedDict:
            if not value and name[0] == "_":
                empty.append(name)
                continue
            has_hooks = True
        elif callable(value) and _wraps_method(owner, name, value) and not traversal.can_store(value):
            traversal.leave_out(owner, name)
            continue
        kept[name] = value
    if has_hooks:
        _leave_out_hooks(owner, kept, empty, traversal)
    return kept, sys.intern(" ".join(empty))


def _wraps_method(owner: object, name: str, value: object) -> bool:
    """Libraries put the wrapper under the method's name, and often keep what it wraps under another."""
    return callable(getattr(type(owner), name, None)) or name.endswith("_forward")


def _leave_out_hooks(owner: Any, attributes: dict[str, Any], empty: list[str], traversal: Traversal) -> None:
    tables, lost = list(hook_tables(attributes)), set()
    for name in tables:
        for number, hook in attributes[name].items():
            if not traversal.can_store(hook):
                lost.add(number)
                traversal.leave_out(owner, f"{name}[{number!r}]")
    for name in tables if lost else ():
        attributes[name] = OrderedDict(item for item in attributes[name].items() if item[0] not in lost)
        if not attributes[name]:
            del attributes[name]
            empty.append(name)


def _is_structural(code: Any, owner: object) -> bool:
    """Whether a hook or wrapper is the owner's own or a library's, as those of pruning and of lazy modules are."""
    while type(code) is functools.partial or type(code).__name__ == "_WrappedHook":
        code = code.func if type(code) is functools.partial else code.hook
    if type(code) is MethodType and code.__self__ is owner:
        return True
    is_from_utils = any(str(base.__module__).startswith("torch.nn.utils.") for base in type(code).__mro__)
    return is_from_utils or origins.is_library_module(getattr(code, "__module__", None))


def users_hooks(model: Any) -> set[int]:
    """The numbers of the hooks, on a model or an optimizer, that a rollback leaves as they are."""
    owners = model.modules() if is_module(model) else [model] if is_optimizer(model) else []
    return {
        number
        for owner in owners
        for name in hook_tables(vars(owner))
        for number, hook in vars(owner)[name].items()
        if name not in _HOOK_OPTIONS and not _is_structural(hook, owner)
    }


def calls_compiled_in_place(model: Any) -> set[int]:
    """The identities of what `Module.compile` has left on a model. No save has that."""
    calls = (vars(owner).get("_compiled_call_impl") for owner in (model.modules() if is_module(model) else ()))
    return {identity(call) for call in calls if call is not None}


def keep_attached_code(owner: object, earlier: dict[str, Any], traversal: Traversal) -> None:
    """Give a module or an optimizer that was rolled back the user's hooks and wrappers among its `earlier` attributes.

    Those that are part of its structure go back with it. So do all, if its weights have other names than they had.
    """
    attributes = vars(owner)
    has_other_weights = any(set(earlier.get(t, ())) != set(attributes.get(t, ())) for t in ("_parameters", "_buffers"))

    def goes_back(code: object) -> bool:
        return (has_other_weights or _is_structural(code, owner)) and traversal.can_store(code)

    numbers, successors = set[object](), {}
    for name in sorted(hook_tables(earlier), key=_HOOK_OPTIONS.__contains__):
        table, saved = earlier[name], attributes.get(name, {})  # Handles refer to the live table itself.
        if name in _HOOK_OPTIONS:
            hooks = {number: option for number, option in {**saved, **table}.items() if number in numbers}
        else:
            hooks = {number: hook for number, hook in saved.items() if goes_back(hook)}
            hooks |= {number: hook for number, hook in table.items() if not goes_back(hook)}
            numbers.update(hooks)
        table.clear()
        table.update(hooks)
        attributes[name] = successors[id(saved)] = table
    _redirect_handles(attributes, successors)
    wrappers = {name: part for name, part in earlier.items() if callable(part) and _wraps_method(owner, name, part)}
    if not all(map(goes_back, wrappers.values())):  # They call each other, so all stay or none does.
        attributes.update(wrappers)
    if "_compiled_call_impl" in earlier:
        attributes["_compiled_call_impl"] = earlier["_compiled_call_impl"]


def _redirect_handles(attributes: dict[str, Any], successors: dict[int, Any]) -> None:
    """A module that removes its own hook, as a lazy one does, holds a handle that was loaded with another table."""
    for handle in attributes.values():
        if type(handle) is origins.library_class("torch.utils.hooks", "RemovableHandle"):
            links = (handle.hooks_dict_ref, *handle.extra_dict_ref)
            first, *rest = (weakref.ref(successors[id(ref())]) if id(ref()) in successors else ref for ref in links)
            handle.hooks_dict_ref, handle.extra_dict_ref = first, tuple(rest)


def _restore(owner: Any, attributes: dict[str, Any], empty: str, kind: Any) -> None:
    numbers = [number for name in hook_tables(attributes) for number in attributes[name] if type(number) is int]
    if numbers:  # A hook that is registered later must not take the number, and so the place, of one of these.
        handle = importlib.import_module("torch.utils.hooks").RemovableHandle
        handle.next_id = max(handle.next_id, max(numbers) + 1)
    for name in empty.split():
        attributes[name] = OrderedDict()
    kind.__setstate__(owner, attributes)


def _torch_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__.startswith("torch.nn.modules."))


def reduce_module(module: Any, traversal: Traversal) -> Reduction:
    """A class that does not pickle its attributes is passed over, as it would come back with other parameters."""
    kind: Any = type(module)
    if str(getattr(kind.__reduce__, "__module__", "")).startswith("torch."):  # It is compiled, or a graph.
        return tuple(module.__reduce_ex__(PROTOCOL))
    parametrized = tuple(module.parametrizations) if is_parametrized(kind) else ()
    kind = kind.__base__ if parametrized else kind
    attributes: Any = kind.__getstate__(module) if has_default_reduction(kind) else None
    is_passed_over = type(attributes) is not dict or "_parameters" not in attributes
    if is_passed_over:
        attributes = _torch_base(kind).__getstate__(module)
    if vars(module).get("_compiled_call_impl") is not None:
        traversal.leave_out(module, COMPILED)
    kept, empty = _storable_state(module, attributes, traversal)
    if is_passed_over and not traversal.can_store(kept):  # Only the class can make the rest.
        return with_attributes(module.__reduce_ex__(PROTOCOL), {name: kept[name] for name in _WEIGHT_TABLES})
    state = (kept, empty, parametrized, *([True] if is_passed_over else []))
    return new_instance, (kind,), state, None, None, set_module_state


@rebuilder("module state")
def set_module_state(module: Any, state: tuple[Any, ...]) -> None:
    attributes, empty, parametrized, *is_passed_over = state
    _restore(module, attributes, empty, _torch_base(type(module)) if is_passed_over else type(module))
    if parametrized:
        parametrize = importlib.import_module(_PARAMETRIZE)
        parametrize._inject_new_class(module)
        for name in parametrized:
            parametrize._inject_property(module, name)


def reduce_optimizer(optimizer: Any, traversal: Traversal) -> Reduction:
    kind: Any = type(optimizer)
    if not has_default_reduction(kind) or kind.__getstate__ is not sys.modules["torch.optim"].Optimizer.__getstate__:
        reduction: Reduction = optimizer.__reduce_ex__(PROTOCOL)
        return reduction
    # The inherited `__getstate__` would drop the hooks, and whatever a subclass has added.
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _SET_BY_SCALER}
    wrapper = attributes.get("step")
    has_scheduler = hasattr(wrapper, "_wrapped_by_lr_sched")
    if has_scheduler:
        del attributes["step"]
        home = getattr(wrapper, "__globals__", {}).get("__name__")
        if home not in ("torch.optim.lr_scheduler", __name__):
            traversal.leave_out(optimizer, "step")
    state = (*_storable_state(optimizer, attributes, traversal), has_scheduler)
    return new_instance, (kind,), state, None, None, set_optimizer_state


def reduce_scaler(scaler: Any, traversal: Traversal) -> Reduction:
    """It is stored as between two steps. Its own `__getstate__` refuses in mid-step, and waits for the device."""
    attributes = dict(vars(scaler))
    if (states := attributes.get("_per_optimizer_states")) is not None:
        attributes["_per_optimizer_states"] = type(states)(states.default_factory)
    return new_instance, (type(scaler),), attributes


def reduce_handle(handle: Any, traversal: Traversal) -> Reduction:
    """Empty tables of hooks are made anew on loading, and a handle that has lost one of those would not load again."""
    hooks, number, *rest = handle.__getstate__()
    return new_instance, (type(handle),), (hooks, number, *(tuple(filter(None, tables)) for tables in rest))


@rebuilder("optimizer state")
def set_optimizer_state(optimizer: Any, state: tuple[dict[str, Any], str, bool]) -> None:
    attributes, empty, has_scheduler = state
    # `Optimizer.__setstate__` needs `defaults`, which a wrapper may lack, and adds a key that some classes never had.
    has_defaults, defaults = "defaults" in attributes, attributes.setdefault("defaults", {})
    has_key = "differentiable" in defaults
    _restore(optimizer, attributes, empty, type(optimizer))
    if not has_key:
        defaults.pop("differentiable", None)
    if not has_defaults:
        vars(optimizer).pop("defaults", None)
    if has_scheduler:
        _report_steps(optimizer)


def _report_steps(optimizer: Any) -> None:
    """A scheduler wraps its optimizer's `step` to learn that it was called, and warns if the wrapper is gone."""
    reference = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def reporting_step(*args: object, **kwargs: object) -> object:
        owner: Any = reference()
        owner._opt_called = True
        return type(owner).step(owner, *args, **kwargs)

    vars(reporting_step)["_wrapped_by_lr_sched"] = True
    optimizer.step = reporting_step
