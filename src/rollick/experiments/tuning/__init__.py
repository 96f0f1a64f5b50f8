"""`rollick.tune`: a search for good settings, and their confirmation on fresh seeds.

- `api.py`, `request.py`, `problem.py`: the public function, its arguments, and their checks.
- `ranges.py`, `ready.py`, `space.py`: what may be tried.
- `runs.py`: one training, in a process of the pool.
- `ledger.py`: the runs that have ended, on the disk. All decisions follow from these, so a search can go on.
- `search.py`: what to try next, and which runs to stop.
- `schedule.py`: sharing the time between the search and the confirmation.
- `results.py`: the confirmed figures, and the files that hold them.

`ranges.py` and `search.py` import Optuna, which is optional.
"""
