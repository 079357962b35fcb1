"""Puts a wrapper in the place of a framework's function."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from rlguard.core import settings, signals
from rlguard.core.errors import GuardError
from rlguard.patch import reach, wrappers
from rlguard.patch.binding import Binding
from rlguard.patch.call import Site
from rlguard.patch.driver import Driver
from rlguard.patch.guard import LOOK, only_declares


class TargetMissing(Exception):
    pass


def owner_in(module: ModuleType, binding: Binding) -> type | ModuleType:
    name = binding.target.class_name
    owner = vars(module).get(name) if name else module
    if binding.target.remote:
        owner = binding.unit.host.classes.behind(owner)
    if not isinstance(owner, (type, ModuleType)):
        raise TargetMissing(f"{module.__name__} has no class {name}")
    if isinstance(owner, type) and (copies := binding.unit.host.copies):
        # Before a late install, a subclass of a copy may have taken the original's place.
        return next((cls for cls in owner.__mro__ if copies.original_of(cls) == name), owner)
    return owner


def patch(owner: type | ModuleType, binding: Binding) -> bool:
    """Put the hook on the function. Return False if it is already there."""
    name, hook = binding.target.function_name, binding.hook
    found = inspect.getattr_static(owner, name, None)
    function = getattr(found, "__func__", found)
    if not callable(function):
        raise TargetMissing(f"{owner.__name__} has no function {name}")
    if _has_hook(function, binding):
        return False
    label = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
    if lacking := [each for each in hook.reads if each not in inspect.signature(function).parameters]:
        raise TargetMissing(f"{label} has no parameter {', '.join(lacking)}")
    code = getattr(wrappers.of(function)[-1], "__code__", None)
    names = {name for each in wrappers.code_in(code) for name in each.co_varnames + each.co_cellvars} if code else ()
    if lacking := [each for each in hook.local_names if each not in names]:
        raise TargetMissing(f"{label} has no local variable {', '.join(lacking)}")

    if hook.body is only_declares:
        return True
    wrapper = _wrap(owner, binding)
    if isinstance(owner, ModuleType):
        _rebind(found, wrapper)
        return True
    wrap_in = functools.partial(_wrap_override, binding)
    reach.note_guarded(owner, binding, wrap_in)
    if hook.subclasses:
        for_each_subclass(owner, wrap_in)
    return True


def replace(owner: Any, name: str, factory: Any) -> Any:
    """Put `factory(what is there)` in its place. wrapt is slow to import, so it waits until now."""
    import wrapt

    return wrapt.wrap_object(owner, name, factory)


def for_each_subclass(base: Any, visit: Callable[[type], None]) -> None:
    """Visit the subclasses that exist, parents first, and those that are defined later."""
    own_hook = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **kwargs: Any) -> None:
        (own_hook.__get__(None, cls) if own_hook else super(base, cls).__init_subclass__)(**kwargs)
        visit(cls)

    base.__init_subclass__ = classmethod(__init_subclass__)
    for cls in subclasses_of(base):
        visit(cls)


def subclasses_of(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [each for child in children for each in (child, *subclasses_of(child))]


def _has_hook(function: Any, binding: Binding) -> bool:
    return any(wrappers.hook_of(layer) == binding.hook.name for layer in wrappers.of(function))


def _wrap_override(binding: Binding, cls: type) -> None:
    try:
        override = vars(cls).get(binding.target.function_name)
        # Anything else, such as a partialmethod, would no longer bind once it is wrapped.
        if type(override) is FunctionType and not _has_hook(override, binding):
            _wrap(cls, binding)
    except Exception as error:
        binding.stand_down(error)


def _wrap(owner: Any, binding: Binding) -> Any:
    def factory(found: Any) -> Any:
        if isinstance(found, (staticmethod, classmethod)):
            return type(found)(_wrapper(found.__func__, binding))
        return binding.unit.host.classes.wrapped(owner, found, functools.partial(_wrapper, binding=binding))

    return replace(owner, binding.target.function_name, factory)


def _wrapper(original: Callable[..., Any], binding: Binding) -> Callable[..., Any]:
    """A plain function: wrapt's proxies cannot be pickled, and torch.compile looks straight through them."""
    site = Site(binding.target, original)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        active, unit, hook = settings.active, binding.unit, binding.hook
        if active is None or ((outer := unit.under_way.get()) is None and hook.inner):
            return original(*args, **kwargs)
        if active is not unit.on_under and not unit.is_on():
            return original(*args, **kwargs)
        if hook.needs_memory and ((args and unit.memories.get(args[0])) or {}).get(hook.needs_memory) is None:
            binding.foreign_calls += 1
            return original(*args, **kwargs)
        try:
            glance = hook.fast_path and hook.fast_path(args, outer)
        except GuardError:
            raise
        except Exception as error:  # unusual arguments are for the hook to look at
            signals.pass_on(error)
            glance = False
        if glance:
            try:
                result = original(*args, **kwargs)
            except Exception as error:
                signals.pass_on(error)
                with Driver(binding, site, args, kwargs) as call:
                    raise
                return call._result
            try:
                if glance is not True and callable(glance) and glance(result) is LOOK:
                    return _look_after_all(Driver(binding, site, args, kwargs), result)
            except GuardError:
                raise
            except Exception as error:
                binding.stand_down(error)
            binding.calls.add()
            return result
        with Driver(binding, site, args, kwargs) as call:
            if not call._settled:
                call._result = original(*call._args, **call._kwargs)
        return call._result

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        if not binding.unit.is_on() or (binding.hook.inner and binding.unit.under_way.get() is None):
            return await original(*args, **kwargs)
        with Driver(binding, site, args, kwargs) as call:
            if not call._settled:
                call._result = await original(*call._args, **call._kwargs)
        return call._result

    wrapper = functools.wraps(original)(guarded_async if inspect.iscoroutinefunction(original) else guarded)
    vars(wrapper).update({"__signature__": inspect.signature(original), wrappers.HOOK: binding.hook.name})
    return wrapper


def _look_after_all(driver: Driver, result: object) -> Any:
    with driver as call:
        call._result = result
    return call._result


def _rebind(original: object, wrapper: object) -> None:
    """Reach the modules that imported the function by name before it was patched."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would make a lazy module load itself.
            namespace = ModuleType.__getattribute__(module, "__dict__")
            for name in [name for name, value in namespace.copy().items() if value is original]:
                namespace[name] = wrapper
