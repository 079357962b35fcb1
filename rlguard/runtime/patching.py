"""Puts a wrapper in the place of a framework's function."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rlguard.runtime.call import Call, Site

if TYPE_CHECKING:
    from rlguard.runtime.binding import Binding

# functools.wraps copies attributes, so this one also shows through other people's wrappers.
_GUARDS = "_rlguard_guards"


class TargetMissing(Exception):
    pass


def patch(module: ModuleType, binding: "Binding") -> bool:
    """False if this guard is already on the function."""
    class_name, _, name = binding.target.attribute.rpartition(".")
    owner = vars(module).get(class_name) if class_name else module
    if not isinstance(owner, (type, ModuleType)):
        raise TargetMissing(f"{module.__name__} has no class {class_name}")
    found = inspect.getattr_static(owner, name, None)
    function = getattr(found, "__func__", found)
    if not callable(function):
        raise TargetMissing(f"{owner.__name__} has no function {name}")
    if binding.guard.name in getattr(function, _GUARDS, ()):
        return False
    if lacking := [each for each in binding.guard.reads if each not in inspect.signature(function).parameters]:
        raise TargetMissing(f"{binding.target.attribute} has no parameter {', '.join(lacking)}")

    wrapper = _wrap(owner, name, binding)
    if isinstance(owner, ModuleType):
        _rebind(found, wrapper)
    elif binding.guard.subclasses:
        _wrap_overrides(owner, name, binding)
    return True


def replace(owner: Any, name: str, factory: Any) -> Any:
    """Put `factory(what is there)` in its place. wrapt is slow to import, so it waits until now."""
    import wrapt

    return wrapt.wrap_object(owner, name, factory)


def _wrap(owner: Any, name: str, binding: "Binding") -> Any:
    def factory(found: Any) -> Any:
        if isinstance(found, (staticmethod, classmethod)):
            return type(found)(_wrapper(found.__func__, binding))
        return _wrapper(found, binding)

    return replace(owner, name, factory)


def _wrapper(original: Callable[..., Any], binding: "Binding") -> Callable[..., Any]:
    """A plain function: wrapt's proxies cannot be pickled, and torch.compile looks straight through them."""
    site = Site(binding, original)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not binding.on:
            return original(*args, **kwargs)
        with Call(site, args, kwargs) as call:
            call.result = original(*call.args, **call.kwargs)
        return call.result

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        if not binding.on:
            return await original(*args, **kwargs)
        with Call(site, args, kwargs) as call:
            call.result = await original(*call.args, **call.kwargs)
        return call.result

    wrapper = functools.wraps(original)(guarded_async if inspect.iscoroutinefunction(original) else guarded)
    names = (*getattr(original, _GUARDS, ()), binding.guard.name)
    vars(wrapper).update({"__signature__": inspect.signature(original), _GUARDS: names})
    return wrapper


def _rebind(original: object, wrapper: object) -> None:
    """Reach the modules that imported the function by name before it was patched."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Plain attribute access would make a lazy module load itself.
            namespace = ModuleType.__getattribute__(module, "__dict__")
            for name in [name for name, value in namespace.copy().items() if value is original]:
                namespace[name] = wrapper


def _wrap_overrides(base: Any, name: str, binding: "Binding") -> None:
    def cover(cls: Any) -> None:
        if name in vars(cls) and binding.guard.name not in getattr(vars(cls)[name], _GUARDS, ()):
            _wrap(cls, name, binding)
        for subclass in cls.__subclasses__():
            cover(subclass)

    own_hook = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **kwargs: Any) -> None:
        (own_hook.__get__(None, cls) if own_hook else super(base, cls).__init_subclass__)(**kwargs)
        try:
            cover(cls)
        except Exception as error:
            binding.stand_down(error)

    cover(base)
    base.__init_subclass__ = classmethod(__init_subclass__)
