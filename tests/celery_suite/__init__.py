"""Runs Celery's own integration tests against `adopt`. `make celery-suite` starts it."""
