"""Depends, and the providers that a function's parameters name with it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any, NoReturn

from treadle.model.errors import InvalidOption
from treadle.tasks.functions import Namespace, signature_of


class Provider:
    """A function that makes a parameter's value for each attempt. `Depends` returns one."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise InvalidOption(f"A provider is a function or a generator function, not {fn!r:.80}. Pass it uncalled.")
        self.fn = fn
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        self.key = provider_key(fn)
        parameters = parameters_of(fn)
        self.providers = providers_in(parameters)  # for its own parameters
        namespace = Namespace(fn)
        self.metadata = {name: namespace.metadata(each.annotation) for name, each in parameters.items()}
        for each in parameters.values():
            refuse_annotated(self.name, each.name, self.metadata[each.name])
            if each.default is Parameter.empty and each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise InvalidOption(
                    f"The provider {self.name}() needs {each.name!r}, which nothing would give it. "
                    "Give that a default or a Depends(…). A provider finds the job's arguments in current_job().args."
                )
            if each.name in self.providers and each.kind is Parameter.POSITIONAL_ONLY:
                raise InvalidOption(f"{self.name}(): {each.name!r} has Depends(…), so it cannot be positional-only.")

    def __repr__(self) -> str:
        return f"Depends({self.name})"

    def __getattr__(self, name: str) -> NoReturn:
        """Explains the use of a default that was never filled in."""
        raise AttributeError(
            f"A Depends(…) has no attribute {name!r}: its function was called with no value in its place. "
            "Treadle gives one only to a task or a provider, and sees it only through decorators with functools.wraps."
        )


def Depends(provider: Callable[..., Any]) -> Any:
    """Has a provider make a keyword-only parameter's value: `db: Session = Depends(open_session)`.

    The provider is a function or a generator, sync or async, and is run for each attempt. The parameter is no part of
    the job's arguments.
    """
    return Provider(provider)


def refuse_annotated(function: str, parameter: str, metadata: Sequence[Any]) -> None:
    """Refuses a Depends(…) in a parameter's `Annotated`."""
    if any(isinstance(each, Provider) for each in metadata):
        raise InvalidOption(
            f"{function}(): {parameter!r} has Depends(…) in its annotation. "
            "Make it the default: `*, x: T = Depends(…)`."
        )


def provider_key(fn: Callable[..., Any]) -> Hashable:
    """What tells one provider from another. Two reads of one bound method are equal, and are not the same object."""
    return fn if isinstance(fn, Hashable) else id(fn)


def parameters_of(fn: Callable[..., Any]) -> Mapping[str, Parameter]:
    """A callable's parameters. A builtin that does not tell them counts as having none."""
    try:
        return signature_of(fn).parameters
    except ValueError:
        return {}
    except TypeError:
        if not callable(fn):
            raise
        # Python 3.11.2, which Debian 12 has, cannot inspect an AsyncMock.
        return signature_of(fn.__call__).parameters  # type: ignore[operator]


def providers_in(parameters: Mapping[str, Parameter]) -> dict[str, Provider]:
    """The provider of each parameter that has one."""
    return {name: each.default for name, each in parameters.items() if isinstance(each.default, Provider)}


def all_providers(providers: Mapping[str, Provider]) -> Iterator[Provider]:
    """Yields these providers, and those that they use in turn."""
    for each in providers.values():
        yield each
        yield from all_providers(each.providers)
