"""How near a server is to its maxmemory."""

from contextlib import suppress

from treadle.model.errors import IncompatibleStore
from treadle.stores.gauges import NEARLY_FULL, Space
from treadle.stores.redis.client import ScriptClient
from treadle.stores.redis.refusals import ServerFull

# A full server refuses a script with no flags, though this one writes nothing. The padding takes the memory that a
# batch of jobs would, since a server that has just refused one is a little under its limit again.
_PROBE = b"#!lua\nreturn 1"
_PADDING = bytes(64 << 10)
_REMEDY = "Remove finished jobs, keep them for less time, or raise maxmemory."


def measure(client: ScriptClient) -> Space:
    """Measures the whole server. One that hides INFO shows only whether it is full."""
    used = limit = None
    with suppress(IncompatibleStore):
        info = dict(line.split(":", 1) for line in client.command(b"INFO", b"memory").splitlines() if ":" in line)
        used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
        limit = int(info.get("maxmemory", 0)) or None
    if used is None or limit:
        try:
            client.command(b"EVAL", _PROBE, b"1", f"{client.prefix}format".encode(), _PADDING)
        except ServerFull as error:
            return Space(used, limit, True, f"{error} {_REMEDY}")
    if used and limit and used >= NEARLY_FULL * limit:
        warning = (
            f"Redis at {client.description} uses {used / limit:.0%} of its maxmemory of {limit / 2**20:,.0f} MB. "
            f"At 100% it takes no new jobs. {_REMEDY}"
        )
        return Space(used, limit, False, warning)
    return Space(used, limit)
