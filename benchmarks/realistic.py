"""The 25 tasks that stand, with no jobs, beside the one that a benchmark drains."""

from treadle import App, Concurrency, Ordered, Rate, Unique


def declare_idle_tasks(app: App) -> None:
    """Declares 17 plain tasks, three with limits, one each with a timeout, dedupe and batches, and two subscribers."""
    for number in range(17):
        app.task(name=f"idle_{number}")(_work)
    app.task(name="call_api", limits=[Rate(100, per="customer")])(_work)
    app.task(name="export", limits=[Concurrency(5)])(_work)
    app.task(name="deliver", limits=[Ordered(per="customer")])(_work)
    app.task(name="render", timeout=60)(_work)
    app.task(name="refresh", dedupe=Unique(per="customer"))(_work)
    app.batch(100, name="index")(_work_on_many)
    signups = app.topic("signups", str)
    for name in "welcome", "add_contact":
        signups.subscribe(app.task(name=name)(_work))


async def _work(customer: str) -> None:
    pass


async def _work_on_many(customers: list[str]) -> None:
    pass
