"""The fused engine: it traces torch functions, lowers them to programs, and runs those in `rollick.kernels`.

In the order of the work: `tracer` records ATen operations, `rules` turn each into those of a `graph`, `schedule`
shares them out among threads, and `assembly` gives them memory. `tracing`, `watch` and `checking` keep a program true
to its function. `acting` and `engine` use all of this for a policy and for an update.
"""
