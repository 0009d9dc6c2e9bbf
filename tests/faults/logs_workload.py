"""Tasks that log, and then crash or hang."""

import json
import logging
import logging.config
import os
import time
from pathlib import Path

from treadle import App, current_job

settings = json.loads(Path(__file__).with_name("settings.json").read_text())
app = App(settings["store"], namespace=settings["namespace"], defaults={"logs": True, "attempts": 1})
log = logging.getLogger("shop")


@app.task(isolated=True)
def crash():
    log.info("before")
    logging.config.dictConfig({"version": 1, "root": {"handlers": []}})
    log.info("after \x1b[2J\nmore")
    while len(app.job(current_job().id).logs()) < 2:
        time.sleep(0.01)
    os._exit(1)


@app.task(isolated=True, timeout=0.2)
def hang():
    try:
        log.info("sleeping")
        time.sleep(60)
    finally:
        log.info("stopped")
