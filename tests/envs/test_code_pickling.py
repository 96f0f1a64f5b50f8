import inspect
import linecache
import pickle

from rollick.envs.code_pickling import pickle_with_source

CELL = "def outer():\n    return lambda: 7\n"


def test_code_from_a_cell_arrives_with_its_source(monkeypatch):
    monkeypatch.setitem(linecache.cache, "cell-1.py", (len(CELL), None, CELL.splitlines(True), "cell-1.py"))
    namespace = {"__name__": "__main__"}
    exec(compile(CELL, "cell-1.py", "exec"), namespace)
    pickled = pickle_with_source(namespace["outer"])
    del linecache.cache["cell-1.py"]

    outer = pickle.loads(pickled)
    assert inspect.getsource(outer) == CELL
    assert (outer()(), outer().__code__.co_filename) == (7, "cell-1.py")
