"""One program for each workflow engine: `python -m peers.engines.NAME WORKFLOW COUNT`, in the engine's environment.

It enqueues, and then works until it is killed. Each step or child notes its number in the file `runs`.

- `steps`: one workflow of COUNT steps.
- `three`: COUNT workflows of three steps.
- `children`: one workflow that waits for COUNT children, one after another.
"""
