"""Turning an LLVM module into machine code, which is kept on the disk under a hash of the module."""

import functools
import hashlib
from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from rollick.kernels.cache import read_checked, write_checked
from rollick.kernels.jit import cache_folder

OPTIMISATION = 2
"""LLVM's level. Tests of much code lower it, to wait less."""

_NO_UNWIND_TABLE = "nounwind"
"""An attribute for every function. Compiled code throws no C++ exception, so it needs no table for unwinding the stack.

A table would be registered with libgcc, for all addresses from the module's first function to its last. Those may lie
far apart, with other modules between them. Newer libgcc then fails to forget a freed module, and the next exception in
torch ends the process.
"""


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(cpu=llvm.get_host_cpu_name(), features=features, opt=OPTIMISATION, jit=True)


def _compile(text: str) -> bytes:
    machine = _target_machine()
    module = llvm.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    for function in module.functions:
        function.add_function_attribute(_NO_UNWIND_TABLE)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=OPTIMISATION)
    # Environments' loops are short, and unrolling them would double the wait.
    tuning.loop_unrolling = False
    tuning.loop_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


class MachineCode:
    """The machine code of a module, loaded for as long as this object lives."""

    def __init__(self, text: str) -> None:
        processor = f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"
        compiler = f"{llvm.llvm_version_info} {OPTIMISATION} {_NO_UNWIND_TABLE}"
        digest = hashlib.sha256(f"{compiler} {processor} {text}".encode()).hexdigest()[:32]
        folder = cache_folder()
        path = None if folder is None else folder / f"environment-{digest}.o"
        with global_compiler_lock:  # LLVM is shared with Numba
            code = None if path is None else read_checked(path)
            if code is None:
                code = _compile(text)
                if path is not None:
                    write_checked(path, code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        """The address of a function."""
        return int(self._engine.get_function_address(name))


@functools.lru_cache(maxsize=16)
def machine_code(text: str) -> MachineCode:
    """The machine code of a module, which the workers of one process share."""
    return MachineCode(text)
