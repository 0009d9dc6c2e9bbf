"""Compares Treadle with other Python queues. `make bench` runs it."""
