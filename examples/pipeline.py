"""Finds the commonest long words in a folder of documents: list them, count each in a job of its own, summarise.

    python examples/pipeline.py [FOLDER]

The default folder is the standard library's email package. Ctrl-C cancels the whole pipeline.
"""

import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from treadle import App, Fail, current_job

app = App()  # $TREADLE_URL, or treadle.db beside this file


class Survey(BaseModel):
    found: int
    read: int
    words: dict[str, int]


def list_documents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".txt", ".md", ".rst", ".py"))


@app.task(queue="documents")
def count_words(path: Path) -> dict[str, int]:
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise Fail(f"{path.name}: {error}") from error  # another attempt would not help
    return Counter(re.findall(r"[a-z]{6,}", text.lower()))


@app.task
def survey(folder: Path) -> Survey:
    job = current_job()
    # A step, so that the list is the same when the handler runs again after its wait.
    paths = job.step("list", list_documents, folder)
    job.progress(10, f"Counting the words of {len(paths)} documents")
    results = job.gather("count", map(count_words.prepare, paths), return_exceptions=True)
    job.progress(90, "Merging the counts")
    counts = [each for each in results if not isinstance(each, Exception)]
    words: Counter[str] = Counter()
    for each in counts:
        words.update(each)
    return Survey(found=len(paths), read=len(counts), words=dict(words.most_common(100)))


@app.task
def summarise(survey: Survey, top: int) -> str:
    words = ", ".join(f"{word} ({count})" for word, count in Counter(survey.words).most_common(top))
    return f"Read {survey.read} of {survey.found} documents. Commonest words: {words or 'none'}."


def main(folder: Path) -> None:
    surveying = survey.enqueue(folder)
    summary = summarise.enqueue(surveying.future_result, top=5)
    with app.worker():
        try:
            for info in surveying.watch():
                print(f"{info.state:9} {info.progress or 0:3.0f}%  {info.progress_message or ''}", flush=True)
            print(summary.result())
        except KeyboardInterrupt:
            surveying.cancel()  # reaches the jobs that it gathered, and the summary that waits for it
            print("Cancelled.")
            sys.exit(130)


if __name__ == "__main__":
    app.logger.disabled = True  # the summary counts the failures
    main(Path(sys.argv[1] if len(sys.argv) > 1 else Path(sysconfig.get_path("stdlib"), "email")).resolve())
