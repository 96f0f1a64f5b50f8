"""A session in a real Jupyter kernel, which is reached through sockets in a folder of its own."""

import base64
import sys
import tempfile

import imageio.v3 as iio
import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

ENVIRONMENT = """
class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place += 1
        return np.full(1, self.place, np.float32), pay(), self.place == 4, False, {}

    def render(self):
        return np.full((8, 8, 3), 50 * self.place, np.uint8)
"""
CELLS = {
    "imports": "import gymnasium, numpy as np, pandas as pd, rollick",
    "helper": "def pay():\n    return 1.0",
    "class": ENVIRONMENT,
    "train": """
def train(**settings):
    with rollick.PPO("MlpPolicy", Corridor, n_envs=2, n_steps=16, batch_size=32, seed=0, **settings) as model:
        return model.learn(64)

def returns(**settings):
    return train(**settings).history["rollout/ep_rew_mean"].tolist()
""",
    "model": "model = train()\nmodel",
    "workers": "returns(backend='process', n_workers=2)",
    "compiled": "returns(compile_env=True)",
    "new helper": "def pay():\n    return 2.0",
    "new class": ENVIRONMENT.replace("== 4", "== 3"),
    "compiled anew": "returns(compile_env=True)",
    "compiled workers": "returns(compile_env=True, backend='process', n_workers=2)",
    "comparison": """
%%capture
result = rollick.compare(Corridor, ["a2c"], steps=20, seeds=2, n_jobs=1, eval_episodes=1, compile_env=True)
""",
    "result": "result",
    "plot of result": "rollick.plot(result)",
    "history": "model.history",
    "table": "pd.DataFrame(model.history)",
    "evaluation": "rollick.evaluate(model, Corridor, 2)",
    "check": "rollick.check(Corridor, 20, compile_env=False)",
    "video": "rollick.record(model, Corridor, 'a.mp4')",
    "plot": "rollick.plot({'_$mine^$': model})",
    "pyplot": "import matplotlib.pyplot as plt\nrollick.plot(model, ax=plt.subplots()[1]);",
    "plot after pyplot": "rollick.plot(model)",
}


@pytest.mark.skipif(sys.platform == "win32", reason="ZeroMQ has no ipc transport there")
def test_a_session(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json")
        NotebookClient(notebook, km=manager, timeout=900, startup_timeout=300).execute(cleanup_kc=True)

    shown = {}
    for name, cell in zip(CELLS, notebook.cells, strict=True):
        assert [output for output in cell.outputs if output.output_type == "stream"] == [], name
        if cell.outputs:
            (output,) = cell.outputs  # nothing is shown twice
            shown[name] = output.data
    texts = {name: data["text/plain"] for name, data in shown.items()}
    assert texts["model"].startswith("<PPO('MlpPolicy', 'Corridor', seed=0")
    assert texts["workers"] == texts["compiled"] == "[4.0, 4.0]"
    assert texts["compiled anew"] == texts["compiled workers"] == "[6.0, 6.0]"
    assert "6.0" in texts["result"]
    assert texts["history"].startswith("<history of 2 rows")
    assert "rollout/ep_rew_mean" in shown["table"]["text/html"]
    assert texts["evaluation"] == "Evaluation(mean=6, std=0, episodes=2, interval=(6, 6))"
    assert "\n\nTo train on it:\n\n" in texts["check"]
    assert "data:video/mp4;base64," in shown["video"]["text/html"]
    for name in ("plot", "plot of result", "pyplot", "plot after pyplot"):
        assert iio.imread(base64.b64decode(shown[name]["image/png"])).std() > 0
