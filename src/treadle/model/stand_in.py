"""The base of objects that take the place of a value which is not there."""

from typing import NoReturn


class StandIn:
    """Can be held and passed on, and raises when it is used as a value."""

    __slots__ = ()

    def _error(self) -> Exception:
        """The error that says why there is no value."""
        raise NotImplementedError

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._error()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # libraries probe for such names
            raise AttributeError(name)
        self._refuse()

    __bool__ = __str__ = __format__ = __len__ = __iter__ = __getitem__ = __contains__ = __call__ = _refuse
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __hash__ = __int__ = __float__ = __index__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
