"""MkDocs hooks: pages for the files that the manual links to outside `docs/`, and the manual as text for models."""

import html
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.nav import Navigation
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+?)/?(?:#[^)]*)?\)")
SOURCE_SUFFIXES = {".py", ".sql", ".lua", ".md", ".toml", ".html"}

_pages: list[Page] = []
_sections: list[tuple[str, list[Page]]] = []


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in sorted({path for file in files.documentation_pages() for path in OUTSIDE.findall(file.content_string)}):
        if (ROOT / path).exists():  # a link to nothing is left for MkDocs to report
            files.append(File.generated(config, f"source/{path}.md", content=_source_page(path)))
    _pages.clear()
    return files


def on_nav(nav: Navigation, **_: object) -> None:
    _sections[:] = [(each.title, [page for page in each.children if page.is_page]) for each in nav]


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    _pages.append(page)
    return markdown if page.file.generated_by else OUTSIDE.sub(r"](source/\1.md)", markdown)


def on_post_build(config: MkDocsConfig) -> None:
    site = Path(config.site_dir)
    for page in _pages:
        (site / page.file.src_uri).write_text(_text(page), encoding="utf-8")

    index = [f"# {config.site_name}\n\n> {config.site_description}\n"]
    whole = index.copy()
    for title, pages in _sections:
        index += [f"## {title}\n", *(f"- [{page.title}]({page.file.src_uri})" for page in pages), ""]
        whole += map(_text, pages)
    (site / "llms.txt").write_text("\n".join(index), encoding="utf-8")
    (site / "llms-full.txt").write_text("\n".join(whole), encoding="utf-8")


def _source_page(path: str) -> str:
    target = ROOT / path
    page = f"---\nsearch:\n  exclude: true\n---\n\n# `{path}`\n"
    if target.is_file():
        return page + _listing(target)
    files = sorted(file for file in target.rglob("*") if file.suffix in SOURCE_SUFFIXES)
    return page + "".join(f"\n## `{file.relative_to(target)}`\n{_listing(file)}" for file in files)


def _listing(file: Path) -> str:
    return f"\n`````{file.suffix[1:]}\n{file.read_text(encoding='utf-8')}\n`````\n"


def _text(page: Page) -> str:
    """A page's Markdown, or what mkdocstrings made of it."""
    if not re.search(r"^::: ", page.markdown, re.MULTILINE):
        return page.markdown
    text = re.sub(r"<h(\d)[^>]*>(.*?)</h\1>", _heading, page.content, flags=re.DOTALL)
    text = re.sub(r"<pre>(.*?)\s*</code></pre>", r"\n```python\n\1\n```\n", text, flags=re.DOTALL)
    text = html.unescape(re.sub(r"<[^>]+>", "", text))
    return re.sub(r"\n\s*\n *", "\n\n", text).strip() + "\n"


def _heading(match: re.Match[str]) -> str:
    words = re.sub(r"<[^>]+>|&para;|¶", "", match[2]).split()
    return f"\n{'#' * int(match[1])} {' '.join(words)}\n"
