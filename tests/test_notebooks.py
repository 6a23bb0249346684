import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_and_shows_something(path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": path.parent}}).execute()
    assert notebook.cells[-1].outputs
