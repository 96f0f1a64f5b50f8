"""The fused engine: it traces torch functions, lowers them to programs, and runs those in `rollick.kernels`.

The modules, in the order of the work:

- Trace. `tracer` records ATen operations on top of an `eager` run, and `inputs` says where the batch comes from.
  `draws` and `rewrites` stand in for torch's random and opaque functions. `origins` finds the user's line for errors.
- Lower. `rules` turn each ATen operation into the `ops` of a `graph`, with the help of `arrays` and `strides`.
  To cover a further operation, start at `rules/__init__.py`.
- Schedule. `schedule` drops dead work, and shares the rest out among threads.
- Assemble. `allocation` gives the buffers memory, and `assembly` writes the instructions. `stretching` makes one
  program serve many sizes of minibatch.
- Guard. `tracing` puts a `watch` on all the Python that `survey` finds, with the user's floats as `moving` inputs.
  `checking` holds a program to eager torch.
- Use. `acting` and `row_trace` run a policy. `engine`, `steps`, `recording` and `optimiser` run an update.
"""
