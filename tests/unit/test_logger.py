"""The logger `treadle`, in a process of its own, since configuring logging changes the whole process."""

import subprocess
import sys

PROGRAM = """
import io, logging.config, treadle
logger, other = logging.getLogger("treadle"), logging.getLogger("other")
logging.config.dictConfig({"version": 1})
logging.config.fileConfig(io.StringIO(
    "[loggers]\\nkeys=root\\n[handlers]\\nkeys=\\n[formatters]\\nkeys=\\n[logger_root]\\nhandlers=\\n"
))
print(logger.isEnabledFor(logging.ERROR), other.isEnabledFor(logging.ERROR))
logging.config.dictConfig({"version": 1, "loggers": {"treadle": {"level": "CRITICAL"}}})
print(logger.isEnabledFor(logging.ERROR))
logger.disabled = True
print(logger.isEnabledFor(logging.CRITICAL))
"""


def test_it_is_silenced_only_on_purpose():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["True", *["False"] * 3]
