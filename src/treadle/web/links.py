"""Addresses under whatever prefix the dashboard is mounted on."""

from urllib.parse import quote, urlencode

from starlette.requests import Request


class Links:
    """Builds the addresses for one request's page. Call it with a path and a query."""

    def __init__(self, request: Request) -> None:
        prefix = request.scope.get("root_path", "")
        self._request, self._root = request, quote(prefix.rstrip("/"))
        self.path: str = request.scope["path"].removeprefix(prefix) or "/"

    def __call__(self, path: str, /, **query: object) -> str:
        return self._root + _address(path, query)

    def job(self, id: str) -> str:
        """The address of a job's page.

        Browsers and proxies rewrite dots, slashes and escapes in a path, so an id with those goes in the query.
        """
        if id in (".", "..") or any(each in id for each in "/\\%"):
            return self("/job", id=id)
        return self(f"/jobs/{quote(id, safe='')}")

    @property
    def here(self) -> str:
        """This page, without the prefix, for a form to come back to."""
        return _address(quote(self.path), dict(self._request.query_params))

    def back(self, to: str) -> str:
        """The address to return to after a change. `to` comes from a form, so only a path on this site is accepted."""
        if not to.startswith("/") or to[1:2] in ("/", "\\") or not to.isprintable():
            to = "/"
        return self._root + to


def _address(path: str, query: dict[str, object] | dict[str, str]) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path
