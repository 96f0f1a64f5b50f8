"""The sampler, which steps environments with actors and returns rollouts.

One collection goes down these files, and its results come back up:

- `sampler`: the public class. `arguments` and `declarations` check what it is given, and `worker_set` starts its
  backend.
- `storage`: the tables. One *exchange* has every worker do one job on its part of them.
- `backends/`: where the workers run. `backends/base.py` says how to add a place.
- `worker`: some environments, and the loop that steps them.
- `actor_set`, `actors`, `policy_actor`: what chooses the actions.

`auto` chooses a backend: `ties` says whether the environments may leave the script's process, and `moving` takes them
elsewhere. The script reaches them through `asking` and `playing`, and `instances` notices when it has stepped its own.
`moving` and `instances` compare `fingerprints`.

`asynchronous` lets each worker go at its own pace, `central` then acts for them all, and `check` is `rollick.check`.
"""
