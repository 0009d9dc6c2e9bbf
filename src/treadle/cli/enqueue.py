"""`treadle enqueue`"""

from contextlib import suppress
from decimal import Decimal
from math import isinf
from typing import IO, Any

import click

from treadle import App, Call, InvalidArguments, UnknownTask
from treadle.cli import exact_json, parsing
from treadle.cli.connect import with_app
from treadle.cli.output import json_option, print_json, progress_bar


@click.command()
@click.argument("task", required=False)
@click.argument("arguments", required=False, metavar="[JSON]")
@click.option("--arg", "pairs", multiple=True, callback=parsing.json_pairs, metavar="NAME=VALUE", help="Repeatable.")
@click.option("--file", "-f", type=click.File("rb"), help="JSON Lines or a JSON array. - is standard input.")
@click.option("--queue", "-q")
@click.option("--priority", type=int)
@click.option("--delay", callback=parsing.duration, metavar="DURATION")
@click.option("--at", callback=parsing.moment, metavar="TIME")
@click.option("--attempts", type=int)
@click.option("--id")
@click.option("--meta", multiple=True, callback=parsing.pairs, metavar="NAME=VALUE", help="Repeatable.")
@json_option
@with_app
def enqueue(
    app: App, task: str | None, arguments: str | None, pairs: Any, file: IO[bytes] | None, as_json: bool, **given: Any
) -> None:
    """Enqueue one job, or a file of them, all or none.

    With TASK, each item of the file is an object of its arguments. Without, each is
    {"task": …, "args": {…}} with any options beside those.
    """
    options = {name: value for name, value in given.items() if value is not None}
    if file and (arguments or pairs or "id" in options):
        raise click.UsageError("With --file, the arguments and any id come from its lines.")
    if file:
        calls = _read(app, task, file, options)
    elif task:
        calls = [_prepare(app, task, _merged(_parsed(arguments or "{}"), pairs or {}), options)]
    else:
        raise click.UsageError("Give a task's name, or --file.")
    stored = app.enqueue_many(calls)
    if as_json:
        for job in stored:
            print_json({"id": job.id, "created": job.created})
    elif file:
        new = sum(job.created for job in stored)
        click.echo(
            f"Enqueued {new:,}." + (f" {len(stored) - new:,} more existed already." if new < len(stored) else "")
        )
    else:
        click.echo(stored[0].id)


def _read(app: App, task: str | None, file: IO[bytes], options: dict[str, Any]) -> list[Call[Any]]:
    name = getattr(file, "name", "<stdin>")
    try:
        items = list(exact_json.read_items(file.read()))
    except InvalidArguments as error:
        raise click.ClickException(f"{name}: {error} Nothing was stored.") from None
    calls = []
    with progress_bar("Checking", len(items)) as advance:
        for place, item in items:
            try:
                calls.append(_call(app, task, _object(item), options))
            except (InvalidArguments, UnknownTask, click.BadParameter) as error:
                raise click.ClickException(f"{place} of {name}: {error} Nothing was stored.") from None
            advance(1)
    return calls


def _call(app: App, task: str | None, item: dict[str, Any], options: dict[str, Any]) -> Call[Any]:
    if task:
        return _prepare(app, task, item, options)
    if "task" not in item:
        raise InvalidArguments('It has no "task". If the lines are arguments, give the task\'s name before --file.')
    if isinstance(item.get("at"), str):
        item["at"] = parsing.to_moment(item["at"])
    name, args = item.pop("task"), item.pop("args", {})
    return _prepare(app, name, args, _merged(exact_json.with_numbers(item, float), options))


def _prepare(app: App, task: str, args: Any, options: dict[str, Any]) -> Call[Any]:
    """Prepares a call whose numbers keep their digits. Only a parameter that is typed as a float may round one."""
    numbers: list[Decimal] = []
    try:
        exact_json.with_numbers(args, numbers.append)
    except RecursionError:
        raise InvalidArguments("The arguments are nested too deeply.") from None
    if not numbers:
        return app.prepare(task, args, **options)
    if app.tasks:
        with suppress(InvalidArguments):  # a parameter of no type takes no Decimal, but may take an equal float
            return _finite(app.prepare(task, args, **options), numbers)
    try:
        return _finite(app.prepare(task, exact_json.with_numbers(args, exact_json.float_if_equal), **options), numbers)
    except InvalidArguments:
        app.prepare(task, exact_json.with_numbers(args, float), **options)  # raises if the mistake lies elsewhere
        raise InvalidArguments(
            "A number has more digits than a float keeps, and its parameter is not known to be a Decimal. "
            "Put the number in double quotes, or round it, or give --app so that the task's types are known."
        ) from None


def _finite(call: Call[Any], numbers: list[Decimal]) -> Call[Any]:
    if any(map(isinf, numbers)) and "Infinity" in call.encoded_args:
        raise InvalidArguments("A number is too large for a float.")
    return call


def _merged(from_json: dict[str, Any], from_options: dict[str, Any]) -> dict[str, Any]:
    for name, value in from_options.items():
        if from_json.get(name, value) != value:
            raise InvalidArguments(f"{name!r} has one value in the JSON and another in an option. Give it once.")
    return from_json | from_options


def _parsed(text: str) -> dict[str, Any]:
    try:
        return _object(exact_json.loads(text))
    except InvalidArguments:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidArguments(f"It is not JSON: {str(error).replace('line 1 ', '')}.") from None


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidArguments('It must be a JSON object, such as {"n": 4}.')
    return value
