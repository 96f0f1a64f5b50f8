"""The torch engine on a GPU or another accelerator, where the host must not wait for each step's results.

- `engine` gives the device many steps, and reads what they reported in one go.
- `rollback` takes back the steps that turn out to have followed a stop, or a loss that isn't finite.
- `mirror` keeps a rollout or a replay buffer on the device, and `feed` makes a step's batch from that.
- `graphs` captures work as CUDA graphs, for `engine` and for `acting`.
"""
