"""The values that the Redis store's Python and Lua share. Lua writes each as `${NAME}`."""

from treadle.model.constants import DEFAULT_ATTEMPTS
from treadle.stores.encoding import to_json
from treadle.stores.formats import FORMAT, OLDEST_RELEASE, RELEASE, release_key
from treadle.stores.types import EXEMPT, FINISHED, NEEDS_KEYS, SECOND, STATES, Retention

# These are part of the stored format.
SEP = "\x1f"  # joins two names; it is a control character, which no name may hold
STATE_NUMBERS = {state: number for number, state in enumerate(STATES, 1)}  # the finished states come last
ARGS_KEY = "args"  # after the namespace's prefix, the hash of large arguments
WAKE_CHANNEL = "wake"  # after the namespace's prefix
ENDS_CHANNEL = "ends"  # likewise; a message is the ids of marked jobs, joined by SEP

WRONG_FORMAT = "format "  # starts a script's refusal of a namespace, and the format key's text follows
SEALED = "sealed "  # starts a script's refusal of a write, and the seal follows as JSON
PAGE_ITEMS = 1000  # the most jobs, records or gates in one page
GROUP_WIDTH = 8  # values in a reply for each group of claims: its size, and all fields but the id, token and arguments


def keep_json(keep: Retention) -> str:
    """Encodes a retention as a list, in the order of the finished states' numbers."""
    return to_json([getattr(keep, state) for state in STATES if state in FINISHED])


LUA_CONSTANTS: dict[str, object] = {
    **{state.upper(): number for state, number in STATE_NUMBERS.items()},
    "FIRST_FINISHED": min(STATE_NUMBERS[state] for state in FINISHED),
    "STATE_COUNT": len(STATES),
    "FORMAT": FORMAT,
    "FORMAT_TEXT": f"treadle {FORMAT} {OLDEST_RELEASE}",
    "RELEASE_NUMBER": "{}{:06}{:06}".format(*release_key(RELEASE)),
    "WRONG_FORMAT": WRONG_FORMAT,
    "SEALED": SEALED,
    "NEEDS_KEYS": NEEDS_KEYS,
    "EXEMPT": EXEMPT,
    "PAGE_ITEMS": PAGE_ITEMS,
    "PAGE_BYTES": 4 << 20,  # of text, which ends a page
    "SEP": SEP,
    "ARGS_KEY": ARGS_KEY,
    "WAKE_CHANNEL": WAKE_CHANNEL,
    "ENDS_CHANNEL": ENDS_CHANNEL,
    "GROUP_WIDTH": GROUP_WIDTH,
    "DEFAULT_ATTEMPTS": DEFAULT_ATTEMPTS,
    "DEFAULT_KEEP_JSON": keep_json(Retention()),
    # Ends the layout of six numbers. Redis searches a small hash from its start, unless a value has over 64 bytes.
    "PADDING": "x" * 17,
    "INLINE_BYTES": 512,  # a longer payload is kept apart from its job
    "RECEIPT_KEEP": 60 * SECOND,  # how long a call's reply is kept for a resend; it must outlast `protocol.DEADLINE`
}
