"""`treadle copy`, `export`, `import` and `unseal`"""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import click

from treadle import App
from treadle.cli.connect import check_exists, chosen_namespace, given_anywhere, with_app
from treadle.cli.logs import printable
from treadle.cli.output import progress_bar
from treadle.cli.parsing import duration
from treadle.transfer.contents import Namespace
from treadle.transfer.copy import Copy
from treadle.transfer.seals import has_role


@click.command()
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@click.option("--namespace", help="The one to move. [env: TREADLE_NAMESPACE; default: treadle]")
@click.option("--to-namespace", help="Its name in the new store, if that differs.")
@click.option("--wait", default="60s", show_default=True, callback=duration, help="For running jobs to finish.")
@click.option("--force", is_flag=True, help="After the wait, go on, and run those jobs again in the new store.")
def copy(source: str, target: str, namespace: str | None, to_namespace: str | None, wait: float, force: bool) -> None:
    """Move a namespace from one store's URL to another's, and leave the first sealed."""
    if given_anywhere("target") or given_anywhere("store"):
        raise click.UsageError("copy takes two URLs, and neither --app nor --store.")
    name = chosen_namespace(given_anywhere("namespace", namespace))
    to_name = name if to_namespace is None else to_namespace.strip()
    with closing(App(source, namespace=name, migrate=False)) as old, closing(App(target, namespace=to_name)) as new:
        check_exists(old)
        origin, destination = Namespace(old.store, name), _lasting(Namespace(new.store, to_name))
        move = Copy(origin, destination)
        click.echo(f"Sealing {origin}, once its running jobs have finished.", err=True)
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the wait lifts its seal
        try:
            move.seal_source(wait, force=force)
        finally:
            signal.signal(signal.SIGTERM, usual)
        click.echo("Sealed. If the copy stops now, run it again, or `treadle unseal` the old store.", err=True)
        with progress_bar("Copying", origin.counts().total()) as advance:
            count = move.fill_target(advance)
    click.echo(f"Copied {count:,} jobs to {destination}, and checked the counts. The old store stays sealed.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@with_app
def export(app: App, file: Path) -> None:
    """Write all of the namespace to a file. The store stays in use."""
    from treadle.transfer.files import export_to

    if str(file) == "-":
        raise click.UsageError("export writes a file, and not to standard output. Give it a name.")
    source = Namespace(app.store, app.namespace)
    with progress_bar("Exporting", source.counts().total()) as advance:
        try:
            count = export_to(file, source, advance)
        except OSError as error:
            raise click.ClickException(f"Cannot write {file}: {error.strerror}.") from error
        except sqlite3.OperationalError as error:  # of the scratch database beside the file
            raise click.ClickException(f"Cannot write {file}: {error}.") from error
    click.echo(f"Exported {count:,} jobs to {file}.")


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_app
def import_(app: App, file: Path) -> None:
    """Fill an empty namespace from a file that export wrote."""
    from treadle.transfer.files import ExportFile

    exported, target = ExportFile(file), _lasting(Namespace(app.store, app.namespace))
    with progress_bar("Importing", exported.counts.total()) as advance:
        exported.import_to(target, advance)
    click.echo(f"Imported {exported.counts.total():,} jobs to {target}, and checked the counts.")


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@with_app
def unseal(app: App, yes: bool) -> None:
    """Open a namespace that copy or import sealed."""
    namespace = Namespace(app.store, app.namespace)
    if not (seal := namespace.portable.sealed()):
        return click.echo(f"The {namespace} is not sealed.")
    if not yes:
        click.echo(printable(f"The {namespace} is sealed: {seal.reason}."))
        lacks = "It lacks some of its jobs. " if has_role(seal, "target") else ""
        click.confirm(f"{lacks}Jobs that are in another store too would then run in both. Unseal it?", abort=True)
    namespace.portable.seal(None)
    return click.echo(f"Unsealed the {namespace}.")


def _lasting(target: Namespace) -> Namespace:
    if target.store.description.startswith("memory:"):
        raise click.UsageError("A memory:// store ends with this command, and the jobs would be lost with it.")
    return target
