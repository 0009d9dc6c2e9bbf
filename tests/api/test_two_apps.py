"""Two apps in one namespace."""

import pytest
from support.waiting import until

from treadle import App, IncompatibleStore, InvalidOption, TreadleError

DAY = 86_400


def make(store, name=None, task="cleanup", **options):
    app = App(store, name=name)
    app.task(lambda event=0: name, name=task, **options)
    return app


@pytest.mark.parametrize("name", ["blog", None])
def test_a_held_name_is_refused_before_anything_is_written(store, name):
    make(store, "shop").worker().run_once()
    before = store.records("tasks"), store.records("task_apps")
    for other in make(store, name, attempts=2), make(store, name, "tidy", aliases=["cleanup"]):
        with pytest.raises(IncompatibleStore, match=r"'cleanup' belongs to the app 'shop'.*treadle release"):
            other.worker().run()
        with pytest.raises(IncompatibleStore):
            next(iter(other.tasks.values())).fetch()
    assert (store.records("tasks"), store.records("task_apps")) == before


def test_another_apps_job_fails_and_a_job_by_name_runs(store):
    shop, blog = make(store, "shop"), make(store, "blog")
    foreign, unnamed = blog.enqueue("cleanup"), make(store).enqueue("cleanup")
    shop.worker().run(until_empty=True)
    by_name = App(store, name="blog").enqueue("cleanup")
    shop.worker().run(until_empty=True)
    fetched = blog.enqueue("cleanup")
    assert (shop.tasks["cleanup"].fetch(), unnamed.result(0), by_name.result(0)) == ([], "shop", "shop")
    for job in foreign, fetched:
        assert job.info().state == "failed"
        assert "The app 'blog' enqueued this job" in job.info().errors[0].message


def test_a_released_name_passes_on_with_its_jobs(store):
    shop, blog = make(store, "shop"), make(store, "blog")
    with shop.worker(), pytest.raises(TreadleError, match="still runs 'cleanup'"):
        blog.release("cleanup")
    left = shop.enqueue("cleanup")
    assert [blog.release("cleanup", "unknown"), blog.release("cleanup")] == [["cleanup"], []]
    blog.worker().run(until_empty=True)
    assert left.result(0) == "blog"
    with pytest.raises(IncompatibleStore, match="belongs to the app 'blog'"):
        shop.worker().run_once()


def test_an_app_gets_its_name_in_a_rolling_deploy(local, caplog):
    named = make(local.store, "shop")
    with make(local.store).worker():
        named.worker().run_once()
        assert named.enqueue("cleanup").result(5) is None
    until(lambda: "running jobs of cleanup that the app shop enqueued" in caplog.text)
    with pytest.raises(InvalidOption, match="An app's name"):
        App(local.store, name=" ")


def declaring(store, kind, version):
    options = {"task": {"attempts": 1 + version}, "schedule": {"schedule": f"{version} 3 1 1 *"}}
    app = make(store, **options.get(kind, {}))
    app.queue("mail", max_size=10 + version if kind == "queue" else 10)
    if kind == "subscription":
        app.topic("news", int).subscribe(app.tasks["cleanup"].using(priority=version))
    return app


@pytest.mark.parametrize(
    ("backend", "kind"),
    [("postgres", "task"), ("sqlite", "schedule"), ("memory", "queue"), ("redis", "subscription")],
    indirect=["backend"],
)
def test_a_declaration_that_keeps_changing_back_is_reported(store, clock, caplog, kind):
    apps = [declaring(store, kind, version) for version in (1, 0)]
    for turn in range(5):  # a deploy, an old worker's restart and a rollback
        apps[turn % 2].worker().run_once()
    assert (apps[0].warnings(), "changing back" in caplog.text) == ([], False)
    apps[1].worker().run_once()
    [warning] = App(store).warnings()
    assert warning.startswith(f"The {kind} ")
    assert "App(name=" in warning
    until(lambda: warning in caplog.text)
    clock.advance(DAY + 1)
    assert apps[0].warnings() == []


def test_many_deploys_and_a_queue_that_is_declared_alike_are_not_reported(local):
    for version in range(6):
        declaring(local.store, "task", version).worker().run_once()
        other = make(local.store, task="other")
        other.queue("mail", max_size=10)
        other.worker().run_once()
    assert local.warnings() == []
