"""Wraps PEFT's functions, so that a change in PEFT can break only anybit's own features."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce, wraps
from importlib import import_module
from importlib.metadata import version
from typing import Any

from anybit.errors import UnsupportedModelError, first_line

# Why a function could not be wrapped, by the feature that needs it.
_misfits: dict[str, str] = {}


def around(feature: str, module: str, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a wrapper in the place of `name`, which may be a method: "Class.method".

    The wrapper's first argument makes the original call, with any arguments changed by keyword.
    Its others are those of the original's that it names.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        needed = list(inspect.signature(wrapper).parameters)[1:]
        *classes, attribute = name.split(".")
        try:
            owner = reduce(getattr, classes, import_module(module))
            signature = inspect.signature(original := getattr(owner, attribute))
        except (ImportError, AttributeError, TypeError, ValueError):
            _misfits[feature] = f"{module} has no function {name}"
            return
        if lacking := [each for each in needed if each not in signature.parameters]:
            _misfits[feature] = f"{module}.{name} takes no {lacking[0]}"
            return

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()

            def call(**changes: Any) -> Any:
                bound.arguments.update(changes)
                return original(*bound.args, **bound.kwargs)

            return wrapper(call, *(bound.arguments[each] for each in needed))

        setattr(owner, attribute, wrapped)

    return install


def require(feature: str) -> None:
    if feature in _misfits:
        raise _refusal(feature, _misfits[feature])


@contextmanager
def using_internals(feature: str) -> Iterator[None]:
    """For code that imports or reads what PEFT does not promise to keep."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise _refusal(feature, first_line(error).rstrip(".")) from error


def _refusal(feature: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"anybit {version('anybit')} cannot {feature} with PEFT {version('peft')}: {reason}. "
        "Upgrade anybit, or install an older PEFT."
    )
