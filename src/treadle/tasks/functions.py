"""Reading a callable: its signature, its annotations, and the function behind its decorators."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, Never, NoReturn, get_origin, get_type_hints

from treadle.model.errors import InvalidOption

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # An annotation may name a class that is defined further down the module, or only for type checkers.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature


def layers(fn: Any) -> Iterator[Any]:
    """Yields the callable, and then each that it hands its call to, through decorators, partials and `__call__`."""
    yield fn
    if hasattr(fn, "__wrapped__"):
        yield from layers(fn.__wrapped__)
    elif isinstance(fn, partial):
        yield from layers(fn.func)
    elif not inspect.isroutine(fn) and not isinstance(fn, type):
        yield from layers(fn.__call__)


def is_wrapped(fn: Callable[..., Any]) -> bool:
    """Whether a call reaches other code than its signature describes, as it does under a decorator."""
    return any(hasattr(each, "__wrapped__") or hasattr(each, "__signature__") for each in layers(fn))


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether calling it gives a coroutine."""
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or (
        not inspect.isroutine(fn) and inspect.iscoroutinefunction(type(fn).__call__)
    )


class Namespace:
    """The names that a function's annotations can use. Make it while the scope around the function is still running."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        *_, function = layers(fn)
        self._globals = getattr(function, "__globals__", {})
        self._locals = _enclosing_scope(function) | {
            each.__name__: each for each in getattr(function, "__type_params__", ())
        }

    def resolve(self, annotations: Mapping[str, Any]) -> dict[str, Any]:
        """The types that the annotations stand for. Raises NameError."""
        written = {name: each for name, each in annotations.items() if each is not inspect.Parameter.empty}
        holder = SimpleNamespace(__annotations__=written)
        hints = get_type_hints(holder, self._globals, self._locals or None, include_extras=True)
        if hints.get("return") in (NoReturn, Never):
            del hints["return"]
        return hints

    def metadata(self, annotation: Any) -> tuple[Any, ...]:
        """What follows the type in an `Annotated`, even if that type is not defined yet."""
        names = dict(self._locals)
        while isinstance(annotation, str):
            try:
                annotation = eval(annotation, self._globals, names)
                break
            except NameError as error:
                if not error.name or error.name in names:
                    break
                names[error.name] = Any
            except Exception:  # `resolve` reports what is still wrong at first use
                break
        return annotation.__metadata__ if get_origin(annotation) is Annotated else ()


def return_type(fn: Any) -> Any:
    """What a step's function is declared to return."""
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(fn, type):
        return fn
    try:
        written = signature_of(fn).return_annotation
    except ValueError:  # some builtins have no signature
        return Any
    try:
        # Only this annotation is read, since the others may name types that are not imported at run time.
        return Namespace(fn).resolve({"return": written}).get("return", Any)
    except NameError as error:
        raise InvalidOption(f"The return annotation of {fn!r} cannot be read: {error}.") from error


def _enclosing_scope(fn: Callable[..., Any]) -> dict[str, Any]:
    """The locals around a nested function, which its postponed annotations may name."""
    outer = getattr(fn, "__qualname__", "").rpartition(".<locals>.")[0]
    frame: FrameType | None = sys._getframe()
    while outer and frame:
        if frame.f_code.co_qualname == outer:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}
