"""The `limits` command."""

import click

from treadle import App, LimitInfo
from treadle.app import context_of
from treadle.cli import exact_json, parsing
from treadle.cli.connect import with_app
from treadle.cli.output import cell, json_option, print_json, print_table
from treadle.limits.given_keys import TypedText, gates_for
from treadle.limits.limit import find_rules
from treadle.limits.report import describe_gates, read_limits

_HEADINGS = "Limit", "Declared", "Set to", "Running", "Backlog", "Share", "Note"
_TAKES = {
    "list": (),
    "set": ("VALUE", "--key"),
    "reset": ("--key", "--all-keys"),
    "pause": ("--key", "--for"),
    "resume": ("--key", "--all-keys"),
}


@click.command()
@click.argument("action", type=click.Choice(list(_TAKES), case_sensitive=False), default="list")
@click.argument("name", required=False)
@click.argument("value", type=int, required=False)
@click.option("--key", "texts", multiple=True, help="One key's value. Repeat it for a limit that is per several.")
@click.option("--key-json", metavar="JSON", help="The key as JSON, where text would be unclear. A list for several.")
@click.option("--all-keys", is_flag=True, help="Reset or resume the limit, and each of its keys too.")
@click.option("--for", "duration", callback=parsing.duration, metavar="DURATION", help="How long to pause.")
@click.option("--most", type=click.IntRange(1), default=100, show_default=True, help="How many to list.")
@json_option
@with_app
def limits(
    app: App,
    *,
    action: str,
    name: str | None,
    value: int | None,
    texts: tuple[str, ...],
    key_json: str | None,
    all_keys: bool,
    duration: float | None,
    most: int,
    as_json: bool,
) -> None:
    """List the limits, or set, reset, pause or resume a named one for every worker."""
    key, context = _key(texts, key_json), context_of(app)
    given = {"VALUE": value is not None, "--key": key is not ..., "--all-keys": all_keys, "--for": duration is not None}
    if extra := [option for option, is_given in given.items() if is_given and option not in _TAKES[action]]:
        raise click.UsageError(f"`limits {action}` takes no {extra[0]}.")
    if action != "list":
        if name is None:
            raise click.UsageError(f"Name the limit to {action}.")
        if action == "pause":
            app.limit(name).pause(duration, key=key)
        elif action != "set":
            getattr(app.limit(name), action)(key=key, all_keys=all_keys)
        elif value is None:
            raise click.UsageError("Give the value to set, after the limit's name.")
        else:
            app.limit(name).set(value, key=key)
    if name is not None and key is not ...:
        keyed = [each for each, rule in find_rules(context, name.strip()).items() if rule["keyed"]]
        found = describe_gates(
            context, [gate for each in keyed for gate in gates_for(context, each, key)], with_shares=True
        )
    else:
        found = read_limits(context, most, name and name.strip(), idle=True, must_exist=action == "list")
    if as_json:
        for each in found:
            print_json(each)
    else:
        print_table(_HEADINGS, list(map(_row, found)), "No limit is declared.")


def _key(texts: tuple[str, ...], key_json: str | None) -> object:
    if key_json is None:
        return ... if not texts else TypedText(texts[0]) if len(texts) == 1 else tuple(map(TypedText, texts))
    if texts:
        raise click.UsageError("Give --key or --key-json, not both.")
    try:
        return exact_json.loads(key_json)
    except (ValueError, RecursionError):
        raise click.UsageError(f"--key-json is not JSON: {key_json!r:.80}. A string needs its quotes.") from None


def _row(limit: LimitInfo) -> list[object]:
    share = None if limit.share is None else f"{limit.share * 100:.3g}%"
    return [limit.name, limit.declared, limit.override, limit.running, limit.backlog, share, note(limit)]


def note(limit: LimitInfo) -> str:
    """Says that a limit is paused, or what is wrong with it."""
    ending = f", ending {cell(limit.paused_until).plain}" if limit.paused_until else ""
    return "; ".join(filter(None, (f"paused{ending}" if limit.paused else None, limit.problem)))
