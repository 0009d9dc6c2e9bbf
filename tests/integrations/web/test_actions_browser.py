"""Double clicks, notices and large bulk actions, in a real browser."""

from playwright.sync_api import expect

from .conftest import on_sqlite


@on_sqlite
def test_a_click_acts_once_and_a_large_action_goes_on_by_itself(app, root, page):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.clock.install()
    echo, notice = app.task(lambda: "done", name="echo"), page.locator("#notice")

    def button(name):
        return page.get_by_role("button", name=name, exact=True)

    job = echo.enqueue()
    job.fail("first")
    page.goto(f"{root}/jobs/{job.id}")
    button("Retry").dblclick()
    expect(notice).to_have_text("Retried 1 job.")
    page.goto(f"{root}/workers")
    page.go_back()
    assert notice.count() == 0
    page.reload()
    assert notice.count() == 0

    app.worker().run_once()
    page.reload()
    button("Retry").click()
    expect(page.get_by_role("heading")).to_have_text("Run 1 completed job again?")
    job.remove()
    button("Retry 1 job").click()
    expect(notice).to_contain_text("no longer exists")
    page.wait_for_load_state()
    page.clock.fast_forward(21_000)
    assert notice.count() == 0

    app.enqueue_many(echo.prepare() for _ in range(2100))
    page.goto(f"{root}/confirm?action=remove&task=echo")
    expect(page.get_by_role("heading")).to_have_text("Remove 2,100 jobs?")  # in two slices
    late = echo.enqueue()
    held = []
    page.route("**/change/matching", lambda route: held.append(route), times=1)
    with page.expect_request("**/change/matching"):
        button("Remove 2,100 jobs").click()
    expect(page.get_by_text("0 of 2,100 jobs done")).to_be_visible()
    button("Stop").click()
    held[0].continue_()
    expect(notice).to_have_text("Removed 600 jobs. Stopped with 1,500 jobs to go.")

    late.cancel()
    page.goto(f"{root}/confirm?action=remove&state=ready")
    button("Remove 1,500 jobs").click()
    expect(notice).to_have_text("Removed 1,500 jobs.")
    assert ([each.id for each in app.jobs], errors) == ([late.id], [])
