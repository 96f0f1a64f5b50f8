import llvmlite.binding as llvm

import rollick
from rollick.envs.translator import machine_code


def test_an_environment_brings_no_table_for_unwinding(monkeypatch):
    """With such a table, freeing the code made torch's next C++ exception abort the process under a recent libgcc."""
    objects = []
    compile_text = machine_code._compile
    monkeypatch.setattr(machine_code, "_compile", lambda text: objects.append(compile_text(text)) or objects[-1])
    monkeypatch.setattr(machine_code, "cache_folder", lambda: None)
    machine_code.machine_code.cache_clear()

    rollick.compile_env("CartPole-v1").close()

    code = llvm.ObjectFileRef.from_data(objects[-1])
    names = [section.name() or b"" for section in code.sections()]
    assert any(b"text" in name for name in names)
    assert not any(b"eh_frame" in name for name in names)
