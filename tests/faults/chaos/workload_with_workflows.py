"""The workload, with the tasks of random workflows. They are kept apart because 0.1.0 loads the workload too."""

from faults.workflow_workload import declare

from . import workload

app = declare(workload.app, pause=0.02)
