"""`treadle enqueue`"""

import json
from typing import IO, Any

import click

from treadle import App, Call, InvalidArguments, UnknownTask
from treadle.cli import parsing
from treadle.cli.connect import with_app
from treadle.cli.output import json_option, print_json, progress_bar


@click.command()
@click.argument("task", required=False)
@click.argument("arguments", required=False, metavar="[JSON]")
@click.option("--arg", "pairs", multiple=True, callback=parsing.json_pairs, metavar="NAME=VALUE", help="Repeatable.")
@click.option("--file", "-f", type=click.File(encoding="utf-8-sig"), help="JSON Lines, or - for standard input.")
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
    app: App, task: str | None, arguments: str | None, pairs: Any, file: IO[str] | None, as_json: bool, **given: Any
) -> None:
    """Enqueue one job, or a file of them, all or none.

    With TASK, each line of the file is an object of its arguments. Without, each is
    {"task": …, "args": {…}} with any options beside those.
    """
    options = {name: value for name, value in given.items() if value is not None}
    if file and (arguments or pairs or "id" in options):
        raise click.UsageError("With --file, the arguments and any id come from its lines.")
    if file:
        calls = _read(app, task, file, options)
    elif task:
        calls = [app.prepare(task, _object(arguments or "{}") | (pairs or {}), **options)]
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


def _read(app: App, task: str | None, file: IO[str], options: dict[str, Any]) -> list[Call[Any]]:
    name = getattr(file, "name", "<stdin>")
    try:
        lines = list(file)
    except UnicodeDecodeError:
        raise click.ClickException(f"{name} is not UTF-8 text. Nothing was stored.") from None
    if lines and lines[0].lstrip().startswith("["):
        raise click.ClickException(f"{name} is a JSON array. Give one object a line, as `jq -c '.[]'` prints.")
    calls = []
    with progress_bar("Checking", len(lines)) as advance:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    calls.append(_call(app, task, _object(line.rstrip()), options))
            except (InvalidArguments, UnknownTask, click.BadParameter) as error:
                raise click.ClickException(f"Line {number} of {name}: {error} Nothing was stored.") from None
            advance(1)
    return calls


def _call(app: App, task: str | None, line: dict[str, Any], options: dict[str, Any]) -> Call[Any]:
    if task:
        return app.prepare(task, line, **options)
    if "task" not in line:
        raise InvalidArguments('It has no "task". If the lines are arguments, give the task\'s name before --file.')
    if isinstance(line.get("at"), str):
        line["at"] = parsing.to_moment(line["at"])
    name, args = line.pop("task"), line.pop("args", {})
    return app.prepare(name, args, **options | line)


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArguments(f"It is not JSON: {str(error).replace('line 1 ', '')}.") from None
    if not isinstance(value, dict):
        raise InvalidArguments('It must be a JSON object, such as {"n": 4}.')
    return value
