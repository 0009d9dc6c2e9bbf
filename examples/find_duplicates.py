"""Finds duplicated functions in a folder of Python code, with a job for each file.

    python examples/find_duplicates.py [FOLDER]

The default folder is the standard library. Kill it halfway and run it again: it carries on where it stopped.
"""

import ast
import hashlib
import sys
import sysconfig
import time
import uuid
import warnings
from collections import defaultdict
from pathlib import Path

import rich
from pydantic import BaseModel
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from treadle import App, Fail, Job

app = App()  # $TREADLE_URL, or treadle.db beside this file


class Function(BaseModel):
    name: str
    path: Path
    line: int
    lines: int
    digest: str


@app.task
def fingerprint(path: Path) -> list[Function]:
    """Hashes each function's syntax tree, so that its name, comments and layout do not count."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise Fail(f"{path.name}: {error}") from error  # another attempt would not help
    functions = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and len(node.body) >= 3:
            digest = hashlib.sha256("".join(map(ast.dump, node.body)).encode()).hexdigest()
            lines = (node.end_lineno or node.lineno) - node.lineno + 1
            functions.append(Function(name=node.name, path=path, line=node.lineno, lines=lines, digest=digest))
    return functions


def enqueue(folder: Path) -> list[Job[list[Function]]]:
    """A file's id is the same in every run, so a job that is already stored is not made again."""
    paths = [path for path in sorted(folder.rglob("*.py")) if "site-packages" not in path.relative_to(folder).parts]
    return app.enqueue_many(
        fingerprint.using(id=uuid.uuid5(uuid.NAMESPACE_URL, path.as_uri()).hex).prepare(path) for path in paths
    )


def count_jobs() -> tuple[int, int]:
    """Those that have finished, and all."""
    counts = app.stats().counts
    return counts["completed"] + counts["failed"] + counts["cancelled"], sum(counts.values())


def work() -> None:
    # Parsing holds the GIL, so more threads would gain nothing. A short lease soon frees the job of a killed run.
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar, app.worker(concurrency=1, lease=3):
        files = bar.add_task("Parsing")
        while not bar.finished:
            time.sleep(0.1)
            done, total = count_jobs()
            bar.update(files, completed=done, total=total)


def report(folder: Path, jobs: list[Job[list[Function]]]) -> None:
    infos = [job.info() for job in jobs]
    copies = defaultdict(list)
    for info in infos:
        for function in info.result or []:
            copies[function.digest].append(function)
    groups = sorted((each for each in copies.values() if len(each) > 1), key=lambda each: -each[0].lines)
    table = Table("Lines", Column("Copies", overflow="fold"), title="The longest duplicates")
    for group in groups[:8]:
        places = "\n".join(f"{each.path.relative_to(folder)}:{each.line} {each.name}" for each in group)
        table.add_row(str(group[0].lines), escape(places))
    if groups:
        rich.print(table)
    failed = sum(info.state == "failed" for info in infos)
    print(f"Files: {len(jobs)}. Could not be parsed: {failed}. Functions with copies: {len(groups)}.")


def main(folder: Path) -> None:
    if not (jobs := enqueue(folder)):
        sys.exit(f"There are no Python files in {folder}.")
    if all(job.created for job in jobs):
        print(f"Enqueued {len(jobs)} jobs, one for each Python file in {folder}.")
    else:
        print("Resuming: {} of {} jobs had finished.".format(*count_jobs()))
    print("Stop it with Ctrl-C or kill -9, then run it again.", flush=True)
    work()
    report(folder, jobs)
    fingerprint.jobs.remove()  # so that the next run starts afresh


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="<unknown>")  # what the parser thinks of the files
    app.logger.disabled = True  # the report counts the failures
    try:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else sysconfig.get_path("stdlib")).resolve())
    except KeyboardInterrupt:
        print("Stopped. The jobs are safe in the store: run it again to finish.")
        sys.exit(130)
