"""Running environments that `envs.translator` has compiled.

A *port* is plain Python that calls one environment, and is translated together with it. It takes the action from a
*stage*, and leaves there what the environment returns. The kernels of `kernels.rolling` move both between stages and
tables.

| File | Job |
| --- | --- |
| `plans` | what ports know of the spaces, as constants |
| `stages` | the stages' memory, and random actions on it |
| `transfer` | translated: values to and from a stage |
| `ports`, `game_ports` | translated: the calls to a Gymnasium environment, and to a PettingZoo game |
| `roller` | the kernels' arguments and threads |
| `infos` | `info_keys`, from stages to columns |
| `driver`, `drivers` | what all drivers of compiled environments share, and one for each interface |
| `checking` | which steps are compared with Python |
| `wrapper` | `rollick.compile_env` |
"""
