"""What `treadle worker` imports: an app with the settings and the tasks that Celery's tests give their own worker."""

import os

from celery.contrib.testing.app import TestApp
from t.integration.tasks import ClassBasedAutoRetryTask

from treadle import App
from treadle.contrib.celery import adopt

settings = {
    "broker_url": os.environ["TEST_BROKER"],
    "result_backend": os.environ["TEST_BACKEND"],
    "result_extended": True,
    "task_create_missing_queues": False,
}
celery_app = TestApp(config=settings, set_as_current=True)
celery_app.set_default()
celery_app.register_task(ClassBasedAutoRetryTask)

app = App(os.environ["SUITE_STORE"])
adopt(celery_app, app)
