"""The FastAPI guide holds the example's files, and they work on a real store as well as in their own tests."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "fastapi_app"

# What the example's own tests cannot show, since the test kit ignores transactions.
ON_A_REAL_STORE = """
import asyncio

from httpx import ASGITransport, AsyncClient
from main import Transaction, add_document, app, lifespan, queue

@app.post("/broken")
async def broken(tx: Transaction):
    await add_document("lost", tx)
    raise RuntimeError

async def main():
    transport = ASGITransport(app, raise_app_exceptions=False)
    async with lifespan(app), AsyncClient(transport=transport, base_url="http://test") as client:
        print((await client.post("/broken")).status_code, await queue.jobs.acount())
        links = (await client.post("/documents", json={"text": "one two"})).json()
        await queue.worker().arun(until_empty=True)
        print((await client.get(links["document"])).json()["words"], (await queue.astats()).total_completed)

asyncio.run(main())
"""


def run(folder: Path, *arguments: str) -> str:
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.db*"))
    env = {name: value for name, value in os.environ.items() if name != "DATABASE_URL"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_guide_holds_every_file_as_it_is() -> None:
    guide = (ROOT / "docs" / "fastapi.md").read_text(encoding="utf-8")

    shown = dict(re.findall(r'^```python title="(.+?)"\n(.*?)^```$', guide, re.DOTALL | re.MULTILINE))

    assert shown == {path.name: path.read_text(encoding="utf-8") for path in EXAMPLE.glob("*.py")}


def test_its_own_tests_pass_and_leave_its_database_alone(tmp_path: Path) -> None:
    assert "7 passed" in run(tmp_path, "-m", "pytest", "-q")
    assert not (tmp_path / "app.db").exists()


def test_a_job_commits_or_rolls_back_with_its_request(tmp_path: Path) -> None:
    assert run(tmp_path, "-c", ON_A_REAL_STORE).splitlines() == ["500 0", "2 1"]
