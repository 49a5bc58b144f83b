"""Run notebooks with papermill in one shared kernel, reset before each, to avoid repeating the imports."""

import contextlib
import json
import uuid

import pandas as pd
import papermill
from jupyter_client.manager import start_new_kernel


@contextlib.contextmanager
def start_shared_kernel():
    manager, client = start_new_kernel(startup_timeout=240)

    def execute_code(code):
        assert client.execute_interactive(code, store_history=False, timeout=240)["content"]["status"] == "ok"

    def run(notebook, directory, variables=(), setup="", **parameters):
        """Run the code `setup` and a notebook in `directory`, and return the final values of its `variables`."""
        execute_code(setup)
        execute_code(f"import os; os.chdir({str(directory)!r}); get_ipython().reset()")
        manager.session.session = str(uuid.uuid4())  # or papermill's client would receive an earlier client's replies
        papermill.execute_notebook(notebook, directory / "out.ipynb", parameters, km=manager, progress_bar=False)
        manager.session.session = str(uuid.uuid4())
        execute_code(f"import pandas; pandas.to_pickle([{', '.join(variables)}], 'variables.pickle')")
        return pd.read_pickle(directory / "variables.pickle")

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def read_outputs(directory):
    cells = json.loads((directory / "out.ipynb").read_text())["cells"]
    return [output for cell in cells for output in cell.get("outputs", [])]


def count_figures(directory):
    return sum("image/png" in output.get("data", {}) for output in read_outputs(directory))
