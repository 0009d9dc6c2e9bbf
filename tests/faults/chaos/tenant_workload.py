"""The workload, with tasks for many tenants. CHAOS_RELEASE chooses which release of it a worker runs."""

import asyncio
import os

from treadle import Concurrency, Fair, Meta, Rate, current_job

from .releases import NARROW, RELEASES, SHARED_SLOTS, TOKEN_PERIOD, TOKENS
from .workload import app, logged

app.queue("narrow", limits=[Concurrency(NARROW, per="region")])
app.queue("shared", limits=[Fair(per=Meta("tenant"), name="plans"), Concurrency(SHARED_SLOTS)])
LIMITS = [
    Concurrency(most, per=per, name="seats" if per == "tenant" else None)
    for per, most in RELEASES[os.environ["CHAOS_RELEASE"]].items()
]


@app.task(name="convert", limits=LIMITS)
async def convert(tenant: str, region: str) -> int:
    with logged(f"{tenant},{region}") as stamp:
        await asyncio.sleep(0.03)
        return stamp


@app.task(name="metered", limits=[Rate(TOKENS, TOKEN_PERIOD, per="tenant", cost="tokens")])
async def metered(tenant: str, tokens: int) -> int:
    with logged(f"{tenant},{tokens}") as stamp:
        return stamp


@app.task(name="imported", queue="shared")
async def imported() -> int:
    with logged(current_job().meta["tenant"]) as stamp:
        return stamp
