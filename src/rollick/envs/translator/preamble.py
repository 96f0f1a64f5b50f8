"""The few functions that every program has, and that are written in LLVM's own language."""

from rollick.envs.translator import memory

ONE_ARGUMENT = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf", "erfc", "tgamma", "lgamma"),
)
TWO_ARGUMENTS = ("pow", "atan2", "hypot", "fmod", "nextafter")
EXACT = {"sqrt": 1, "fabs": 1, "floor": 1, "ceil": 1, "trunc": 1, "rint": 1, "copysign": 2, "fma": 3}
"""The functions with only one right result, which LLVM may work out itself, with their numbers of arguments."""

# The results of `@poll`, and what an entry returns.
GO_ON = 0
INTERRUPTED = 1
OUT_OF_MEMORY = 2


def _declarations() -> str:
    # With `nobuiltin`, a call has the C library's bits whether or not its argument is a constant.
    lines = [f"declare double @{name}(double) nobuiltin nounwind readnone willreturn" for name in ONE_ARGUMENT]
    lines += [
        f"declare double @{name}(double, double) nobuiltin nounwind readnone willreturn" for name in TWO_ARGUMENTS
    ]
    lines += [f"declare double @llvm.{name}.f64({', '.join(['double'] * n)})" for name, n in EXACT.items()]
    lines += [f"declare {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64, i64)" for name in ("add", "sub", "mul")]
    return "\n".join(lines)


def _field(name: str, offset: int) -> str:
    return f"%{name} = getelementptr i8, ptr %context, i64 {offset}"


TEXT = f"""
{_declarations()}
declare i1 @llvm.expect.i1(i1, i1)
declare i64 @llvm.fptosi.sat.i64.f64(double)
declare i64 @llvm.fptoui.sat.i64.f64(double)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare void @Py_DecRef(ptr)

define internal i64 @zero(ptr %context, i64 %start, i64 %n_bytes) alwaysinline {{
  %target = inttoptr i64 %start to ptr
  call void @llvm.memset.p0.i64(ptr %target, i8 0, i64 %n_bytes, i1 false)
  ret i64 0
}}

define internal i64 @move(ptr %context, i64 %to, i64 %from, i64 %n_bytes) alwaysinline {{
  %target = inttoptr i64 %to to ptr
  %source = inttoptr i64 %from to ptr
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %n_bytes, i1 false)
  ret i64 0
}}

; A block of a multiple of 8 bytes, with its header written.
define internal i64 @allocate(ptr %context, i64 %n_bytes, i64 %layout) {{
start:
  {_field("free_at", memory.FREE)}
  {_field("limit_at", memory.LIMIT)}
  %free = load i64, ptr %free_at
  %limit = load i64, ptr %limit_at
  %end = add i64 %free, %n_bytes
  %is_full = icmp ugt i64 %end, %limit
  br i1 %is_full, label %full, label %done
full:
  %fresh = call i64 @add_chunk(ptr %context, i64 %n_bytes)
  br label %done
done:
  %block = phi i64 [%free, %start], [%fresh, %full]
  %next = add i64 %block, %n_bytes
  store i64 %next, ptr %free_at
  %header_at = inttoptr i64 %block to ptr
  %header = or i64 %n_bytes, %layout
  store i64 %header, ptr %header_at
  %origin_at = getelementptr i8, ptr %header_at, i64 {memory.ORIGIN}
  store i64 0, ptr %origin_at
  ret i64 %block
}}

; Returns where the new chunk's first block goes. A heap that is too large uses up the fuel, so a poll comes next.
define internal i64 @add_chunk(ptr %context, i64 %n_bytes) noinline cold {{
  {_field("chunks_at", memory.CHUNKS)}
  {_field("usual_at", memory.CHUNK_BYTES)}
  {_field("heap_at", memory.HEAP_BYTES)}
  {_field("limit_at", memory.LIMIT)}
  {_field("is_due_at", memory.IS_DUE)}
  {_field("fuel_at", memory.FUEL)}
  %usual = load i64, ptr %usual_at
  %size = add i64 %usual, %n_bytes
  %with_link = add i64 %size, {memory.WORD}
  %chunk = call ptr @malloc(i64 %with_link)
  %before = load i64, ptr %chunks_at
  store i64 %before, ptr %chunk
  %address = ptrtoint ptr %chunk to i64
  store i64 %address, ptr %chunks_at
  %limit = add i64 %address, %with_link
  store i64 %limit, ptr %limit_at
  store i64 1, ptr %is_due_at
  %heap_before = load i64, ptr %heap_at
  %heap = add i64 %heap_before, %size
  store i64 %heap, ptr %heap_at
  %is_too_large = icmp ugt i64 %heap, {memory.MOST_HEAP_BYTES}
  %fuel_before = load i64, ptr %fuel_at
  %fuel = select i1 %is_too_large, i64 0, i64 %fuel_before
  store i64 %fuel, ptr %fuel_at
  %first = add i64 %address, {memory.WORD}
  ret i64 %first
}}

; Frees a chunk, and all before it.
define i64 @release(ptr %context, i64 %latest) {{
start:
  br label %test
test:
  %address = phi i64 [%latest, %start], [%before, %one]
  %is_done = icmp eq i64 %address, 0
  br i1 %is_done, label %done, label %one
one:
  %chunk = inttoptr i64 %address to ptr
  %before = load i64, ptr %chunk
  call void @free(ptr %chunk)
  br label %test
done:
  ret i64 0
}}

; Notes a line that a fault is passing through.
define internal void @trace(ptr %context, i64 %line) noinline cold {{
start:
  {_field("length_at", memory.TRACE_LENGTH)}
  {_field("first_at", memory.TRACE)}
  %length = load i64, ptr %length_at
  %has_room = icmp ult i64 %length, {memory.MOST_TRACED}
  br i1 %has_room, label %note, label %done
note:
  %place = getelementptr i64, ptr %first_at, i64 %length
  store i64 %line, ptr %place
  %longer = add i64 %length, 1
  store i64 %longer, ptr %length_at
  br label %done
done:
  ret void
}}

; Whether a long loop may go on. On the main thread this runs signal handlers, and keeps what they raise.
define i64 @poll(ptr %context) noinline cold {{
start:
  %class_at = alloca ptr
  %traceback_at = alloca ptr
  {_field("fuel_at", memory.FUEL)}
  {_field("heap_at", memory.HEAP_BYTES)}
  {_field("stop_at", memory.STOP)}
  {_field("signal_at", memory.SIGNAL)}
  store i64 {memory.ROUNDS_BETWEEN_POLLS}, ptr %fuel_at
  %heap = load i64, ptr %heap_at
  %is_too_large = icmp ugt i64 %heap, {memory.MOST_HEAP_BYTES}
  br i1 %is_too_large, label %too_large, label %ask
too_large:
  ret i64 {OUT_OF_MEMORY}
ask:
  %flag_at = load ptr, ptr %stop_at
  %lock = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  %has_raised = icmp ne i32 %status, 0
  br i1 %has_raised, label %raised, label %done
raised:
  call void @PyErr_Fetch(ptr %class_at, ptr %signal_at, ptr %traceback_at)
  call void @PyErr_NormalizeException(ptr %class_at, ptr %signal_at, ptr %traceback_at)
  %class = load ptr, ptr %class_at
  call void @Py_DecRef(ptr %class)
  %traceback = load ptr, ptr %traceback_at
  call void @Py_DecRef(ptr %traceback)
  store volatile i64 1, ptr %flag_at
  br label %done
done:
  call void @PyGILState_Release(i32 %lock)
  %flag = load volatile i64, ptr %flag_at
  %must_stop = icmp ne i64 %flag, 0
  %answer = select i1 %must_stop, i64 {INTERRUPTED}, i64 {GO_ON}
  ret i64 %answer
}}
"""
