"""The dashboard."""

try:
    from treadle.web.site import dashboard
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"The dashboard needs {error.name}: install treadle[web].", name=error.name) from error

__all__ = ["dashboard"]
