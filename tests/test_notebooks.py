import sys

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from matplotlib import pyplot

from tests.models.tiny import write_tiny_model
from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_and_shows_something(path, tmp_path, monkeypatch, capsys):
    """In this process, since a kernel would spend most of its time on imports."""
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    if "DGP_MODEL" in path.read_text():
        monkeypatch.setenv("DGP_MODEL", str(write_tiny_model("dinov2", tmp_path)))
    shell = InteractiveShell()
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            pyplot.close("all")
            capsys.readouterr()
            outcome = shell.run_cell(cell.source.replace("%matplotlib inline", ""))
            outcome.raise_error()
    assert outcome.result is not None or capsys.readouterr().out or pyplot.get_fignums()
