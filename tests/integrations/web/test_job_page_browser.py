"""A job's page in a real browser, while the job goes on."""

import logging

from playwright.sync_api import expect

from treadle import Signal, current_job

from .conftest import on_sqlite

AMOUNT = Signal("amount", int)


@on_sqlite
def test_the_page_follows_the_job_and_a_value_goes_once_to_the_wait_it_was_typed_for(app, root, page):
    @app.task(logs=True)
    def refund() -> None:
        for name in "first", "second", "third":
            logging.getLogger("shop").info("before the %s", name)
            current_job().wait(name, AMOUNT)

    job = refund.enqueue()
    app.worker().drain(30)
    field, send = page.get_by_label("Value, in JSON"), page.get_by_role("button", name="Send")
    page.clock.install()
    page.goto(f"{root}/jobs/{job.id}")
    field.fill("9")
    job.send(AMOUNT, 1)  # somebody else answers first
    app.worker().drain(30)
    page.clock.run_for(2000)
    expect(page.locator("#log")).to_contain_text("before the second")
    expect(page.locator("#steps")).to_contain_text("second")
    expect(field).to_have_value("9")
    send.click()
    expect(page.get_by_text("nothing more was sent")).to_be_visible()

    field.fill('"two"')
    field.press("Enter")
    expect(page.locator("#mistake")).to_contain_text("takes int")
    field.fill("2")
    send.dblclick()
    expect(field).to_have_count(0)
    app.worker().drain(30)
    assert [step.result for step in job.info().steps] == [1, 2, None]
