"""Libraries that the benchmarks set beside this one. They are in the `peers` dependency group."""

import os
from contextlib import contextmanager
from unittest import mock


@contextmanager
def dbos_workflow(database_url, step, **step_options):
    """Launch DBOS, and give `run(workflow_id, *arguments)`: a workflow whose one step is `step`.

    The launch recovers the workflows that an earlier process left pending.
    """
    # Without these variables, DBOS talks to nothing but its database.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DBOS")}
    with mock.patch.dict(os.environ, kept, clear=True):
        from dbos import DBOS, SetWorkflowID

        DBOS(
            config={
                "name": "benchmark",
                "application_version": "1",
                "system_database_url": database_url,
                "enable_otlp": False,
                "log_level": "CRITICAL",
            }
        )
        durable_step = DBOS.step(name="step", **step_options)(step)

        @DBOS.workflow(name="workflow")
        def workflow(*arguments):
            return durable_step(*arguments)

        def run(workflow_id, *arguments):
            with SetWorkflowID(workflow_id):
                return workflow(*arguments)

        DBOS.launch()
        try:
            yield run
        finally:
            DBOS.destroy(destroy_registry=True)
