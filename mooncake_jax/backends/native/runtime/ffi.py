"""XLA's foreign-function interface, as ``xla/ffi/api/c_api.h`` lays it out, and the code that speaks it."""

import functools
import re
from pathlib import Path

import jax

# In bytes, by struct and field. The tests compare them with the installed header.
OFFSETS = {
    "CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "args.args": 72, "rets.rets": 112},
    "Buffer": {"data": 24},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {"api_version": 8, "traits": 32},
    "Api_Version": {"major_version": 16, "minor_version": 20},
    "Api": {
        "XLA_FFI_Error_Create": 48,
        "XLA_FFI_Error_Destroy": 64,
        "XLA_FFI_ThreadPool_Schedule": 136,
        "XLA_FFI_ThreadPool_NumThreads": 144,
    },
    "Error_Create_Args": {"message": 16, "errc": 24},
    "Error_Destroy_Args": {"error": 16},
    "ThreadPool_Schedule_Args": {"ctx": 16, "task": 24, "data": 32},
    "ThreadPool_NumThreads_Args": {"ctx": 16, "num_threads": 24},
}
_FRAME, _API = OFFSETS["CallFrame"], OFFSETS["Api"]

HUGE_PAGE = _HEADER = 2**21

_FIELD = """
define internal ptr @field(ptr %struct, i64 %offset) alwaysinline {
  %at = getelementptr i8, ptr %struct, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}
"""


def header() -> Path:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


@functools.cache
def handler() -> str:
    """What XLA calls. It answers the request for metadata, which comes first, and otherwise runs ``@kernel``."""
    text = header().read_text()
    major, minor = (re.findall(rf"#define XLA_FFI_API_{part} (\d+)", text)[0] for part in ("MAJOR", "MINOR"))
    buffers = (
        f"""
define internal ptr @{name}(ptr %frame, i64 %number) alwaysinline {{
  %list = call ptr @field(ptr %frame, i64 {_FRAME[field]})
  %offset = mul i64 %number, 8
  %buffer = call ptr @field(ptr %list, i64 %offset)
  %data = call ptr @field(ptr %buffer, i64 {OFFSETS["Buffer"]["data"]})
  ret ptr %data
}}"""
        for name, field in (("argument", "args.args"), ("result", "rets.rets"))
    )
    return f"""{_FIELD}{"".join(buffers)}
define ptr @handler(ptr %frame) nounwind {{
  %extension = call ptr @field(ptr %frame, i64 {_FRAME["extension_start"]})
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %execute, label %extended
extended:
  %type_at = getelementptr i8, ptr %extension, i64 {OFFSETS["Metadata_Extension"]["extension_base.type"]}
  %type = load i32, ptr %type_at
  %is_query = icmp eq i32 %type, 1
  br i1 %is_query, label %answer, label %execute
answer:
  %metadata = call ptr @field(ptr %extension, i64 {OFFSETS["Metadata_Extension"]["metadata"]})
  %version = getelementptr i8, ptr %metadata, i64 {OFFSETS["Metadata"]["api_version"]}
  store {{i64, ptr, i32, i32, i32}} {{i64 24, ptr null, i32 {major}, i32 {minor}, i32 0}}, ptr %version
  ret ptr null
execute:
  %error = call ptr @kernel(ptr %frame)
  ret ptr %error
}}
"""


# Compiled once, and shared by all kernels.
#
# `mooncake_parallel` runs `task(record, i, worker)` for each `i` below `count`. The caller is worker 0, and waits only
# for the steps that another thread has begun, so a busy pool cannot hold it up. A helper may start after the caller has
# returned, and then finds no step left. That is why the job is on the heap, with a count of references.
#
# The steps are cut into one share for each worker, who goes on to the others' when its own is done. So from loop to
# loop a core mostly has the same part of an array, which is then in its cache.
SHARED = f"""{_FIELD}
; Shares, steps done, references, count, task, record, next worker. Then each share has a line, for its steps taken.
%job = type {{i64, i64, i64, i64, ptr, ptr, i64}}
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare ptr @mooncake_callback(i64, ptr)

define internal void @work(ptr %job, i64 %worker) {{
start:
  %done = getelementptr %job, ptr %job, i32 0, i32 1
  %count_at = getelementptr %job, ptr %job, i32 0, i32 3
  %count = load i64, ptr %count_at
  %task = call ptr @field(ptr %job, i64 32)
  %record = call ptr @field(ptr %job, i64 40)
  %shares = load i64, ptr %job
  br label %visit
visit:
  %visited = phi i64 [0, %start], [%one_more, %move_on]
  %unwrapped = add i64 %worker, %visited
  %share = urem i64 %unwrapped, %shares
  %line = add i64 %share, 1
  %taken_at = getelementptr [64 x i8], ptr %job, i64 %line
  %low = mul i64 %share, %count
  %high = add i64 %low, %count
  %first = udiv i64 %low, %shares
  %stop = udiv i64 %high, %shares
  br label %take
take:
  %taken = atomicrmw add ptr %taken_at, i64 1 monotonic
  %step = add i64 %first, %taken
  %is_left = icmp slt i64 %step, %stop
  br i1 %is_left, label %run, label %move_on
run:
  call void %task(ptr %record, i64 %step, i64 %worker)
  atomicrmw add ptr %done, i64 1 release
  br label %take
move_on:
  %one_more = add i64 %visited, 1
  %has_more = icmp slt i64 %one_more, %shares
  br i1 %has_more, label %visit, label %end
end:
  ret void
}}

define internal void @release(ptr %job) {{
  %references = getelementptr %job, ptr %job, i32 0, i32 2
  %before = atomicrmw sub ptr %references, i64 1 acq_rel
  %is_last = icmp eq i64 %before, 1
  br i1 %is_last, label %drop, label %end
drop:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}}

define internal void @help(ptr %job) {{
  %workers = getelementptr %job, ptr %job, i32 0, i32 6
  %worker = atomicrmw add ptr %workers, i64 1 monotonic
  call void @work(ptr %job, i64 %worker)
  call void @release(ptr %job)
  ret void
}}

; Calls a function of the API whose arguments are the context and up to two pointers. False if it failed.
define internal i1 @ask(ptr %frame, i64 %function, i64 %size, ptr %first, ptr %second) {{
  %args = alloca {{i64, ptr, ptr, ptr, ptr}}
  %api = call ptr @field(ptr %frame, i64 {_FRAME["api"]})
  %context = call ptr @field(ptr %frame, i64 {_FRAME["ctx"]})
  %a = insertvalue {{i64, ptr, ptr, ptr, ptr}} zeroinitializer, i64 %size, 0
  %b = insertvalue {{i64, ptr, ptr, ptr, ptr}} %a, ptr %context, 2
  %c = insertvalue {{i64, ptr, ptr, ptr, ptr}} %b, ptr %first, 3
  %d = insertvalue {{i64, ptr, ptr, ptr, ptr}} %c, ptr %second, 4
  store {{i64, ptr, ptr, ptr, ptr}} %d, ptr %args
  %called = call ptr @field(ptr %api, i64 %function)
  %error = call ptr %called(ptr %args)
  %is_fine = icmp eq ptr %error, null
  br i1 %is_fine, label %end, label %failed
failed:
  %e = insertvalue {{i64, ptr, ptr}} {{i64 24, ptr null, ptr null}}, ptr %error, 2
  store {{i64, ptr, ptr}} %e, ptr %args
  %destroy = call ptr @field(ptr %api, i64 {_API["XLA_FFI_Error_Destroy"]})
  call void %destroy(ptr %args)
  br label %end
end:
  ret i1 %is_fine
}}

define void @mooncake_parallel(ptr %frame, ptr %task, ptr %record, i64 %count, i64 %most) {{
start:
  %threads_at = alloca i64
  store i64 1, ptr %threads_at
  call i1 @ask(ptr %frame, i64 {_API["XLA_FFI_ThreadPool_NumThreads"]}, i64 32, ptr %threads_at, ptr null)
  %threads = load i64, ptr %threads_at
  %allowed = call i64 @llvm.smin.i64(i64 %threads, i64 %most)
  %workers = call i64 @llvm.smax.i64(i64 %allowed, i64 1)
  %lines = add i64 %workers, 1
  %job = call ptr @calloc(i64 %lines, i64 64)
  %has_failed = icmp eq ptr %job, null
  br i1 %has_failed, label %alone, label %share
alone:
  %step = phi i64 [0, %start], [%next_step, %alone]
  call void %task(ptr %record, i64 %step, i64 0)
  %next_step = add i64 %step, 1
  %is_left = icmp slt i64 %next_step, %count
  br i1 %is_left, label %alone, label %end
share:
  %a = insertvalue %job {{i64 0, i64 0, i64 1, i64 0, ptr null, ptr null, i64 1}}, i64 %count, 3
  %b = insertvalue %job %a, ptr %task, 4
  %c = insertvalue %job %b, ptr %record, 5
  %d = insertvalue %job %c, i64 %workers, 0
  store %job %d, ptr %job
  %done_at = getelementptr %job, ptr %job, i32 0, i32 1
  %references = getelementptr %job, ptr %job, i32 0, i32 2
  br label %recruit
recruit:
  %recruited = phi i64 [1, %share], [%one_more, %schedule]
  %is_short = icmp slt i64 %recruited, %workers
  br i1 %is_short, label %schedule, label %join
schedule:
  %one_more = add i64 %recruited, 1
  atomicrmw add ptr %references, i64 1 monotonic
  %is_scheduled = call i1 @ask(ptr %frame, i64 {_API["XLA_FFI_ThreadPool_Schedule"]}, i64 40, ptr @help, ptr %job)
  br i1 %is_scheduled, label %recruit, label %refused
refused:
  call void @release(ptr %job)
  br label %join
join:
  call void @work(ptr %job, i64 0)
  br label %check
check:
  %done = load atomic i64, ptr %done_at acquire, align 8
  %is_finished = icmp eq i64 %done, %count
  br i1 %is_finished, label %leave, label %wait
wait:
  call i32 @sched_yield()
  br label %check
leave:
  call void @release(ptr %job)
  br label %end
end:
  ret void
}}

; XLA maps a large buffer afresh for each call, and the first touch of each page then takes longer than computing it.
; Linux can be asked for pages of 2 MiB within a buffer, as NumPy does for its own. If it declines, nothing changes.
define void @mooncake_huge_pages(ptr %buffer, i64 %size) {{
  %address = ptrtoint ptr %buffer to i64
  %start = and i64 %address, -4096
  %pages = inttoptr i64 %start to ptr
  call i32 @madvise(ptr %pages, i64 %size, i32 14)
  ret void
}}

; Even huge pages take a tenth of a network's step to clear. So on Linux one mapping is kept from call to call, and
; stands in for the large scratch buffer that XLA has allocated, whose pages are then never touched. Between calls it is
; marked as free, so the system takes it back when memory is short. Its first page holds its size.
@spare = internal global ptr null

define internal void @unmap(ptr %mapping) {{
  %is_none = icmp eq ptr %mapping, null
  br i1 %is_none, label %end, label %drop
drop:
  %size = load i64, ptr %mapping
  call i32 @munmap(ptr %mapping, i64 %size)
  br label %end
end:
  ret void
}}

define ptr @mooncake_borrow(ptr %given, i64 %size) {{
  %needed = add i64 %size, {_HEADER}
  %spare = atomicrmw xchg ptr @spare, ptr null acq_rel
  %is_none = icmp eq ptr %spare, null
  br i1 %is_none, label %map, label %measure
measure:
  %room = load i64, ptr %spare
  %fits = icmp uge i64 %room, %needed
  br i1 %fits, label %lend, label %map
map:
  call void @unmap(ptr %spare)
  %fresh = call ptr @mmap(ptr null, i64 %needed, i32 3, i32 34, i32 -1, i64 0) ; read and write; private and anonymous
  %has_failed = icmp eq ptr %fresh, inttoptr (i64 -1 to ptr)
  br i1 %has_failed, label %refuse, label %label
label:
  store i64 %needed, ptr %fresh
  call void @mooncake_huge_pages(ptr %fresh, i64 %needed)
  br label %lend
lend:
  %mapping = phi ptr [%spare, %measure], [%fresh, %label]
  %start = getelementptr i8, ptr %mapping, i64 {_HEADER}
  ret ptr %start
refuse:
  ret ptr %given
}}

define void @mooncake_give_back(ptr %given, ptr %borrowed, i64 %size) {{
  %is_given = icmp eq ptr %given, %borrowed
  br i1 %is_given, label %end, label %keep
keep:
  call i32 @madvise(ptr %borrowed, i64 %size, i32 8)
  %mapping = getelementptr i8, ptr %borrowed, i64 -{_HEADER}
  %other = atomicrmw xchg ptr @spare, ptr %mapping acq_rel
  call void @unmap(ptr %other)
  br label %end
end:
  ret void
}}

; Runs a callback in Python, and turns the message that it returns, if any, into an error of XLA's.
define ptr @mooncake_host(ptr %frame, i64 %key, ptr %data) {{
  %args = alloca {{i64, ptr, ptr, i32}}
  %message = call ptr @mooncake_callback(i64 %key, ptr %data)
  %is_fine = icmp eq ptr %message, null
  br i1 %is_fine, label %fine, label %failed
fine:
  ret ptr null
failed:
  %filled = insertvalue {{i64, ptr, ptr, i32}} {{i64 28, ptr null, ptr null, i32 13}}, ptr %message, 2
  store {{i64, ptr, ptr, i32}} %filled, ptr %args
  %api = call ptr @field(ptr %frame, i64 {_FRAME["api"]})
  %create = call ptr @field(ptr %api, i64 {_API["XLA_FFI_Error_Create"]})
  %error = call ptr %create(ptr %args)
  ret ptr %error
}}
"""
