; The machine code between the kernel and Python. traps.py compiles it, and explains why it is not Python.
; Addresses are passed as i64. The offsets are those of Linux on x86-64.

; Set by traps.py.
@handler = global i64 0          ; the Python function that takes an event's address
@on_error = global i64 0         ; the Python function that takes an exception which `handler` raised
@ranges = global i64 0           ; (start, end) pairs: the memory that has guarded pages
@range_count = global i64 0
@older_actions = global i64 0    ; by signal, the address of the `struct sigaction` that ours replaced

@takes_number = constant [2 x i8] c"L\00"
@takes_object = constant [4 x i8] c"(O)\00"

declare i32* @__errno_location()
declare i64 @calloc(i64, i64)
declare void @free(i64)
declare i32 @clock_gettime(i32, i64)
declare i32 @mprotect(i64, i64, i32)
declare i32 @raise(i32)
declare i32 @sigaction(i32, i64, i64)
declare i64 @pthread_self()
declare i32 @pthread_create(i64*, i64, i64 (i64)*, i64)
declare i32 @pthread_detach(i64)
declare i32 @pthread_timedjoin_np(i64, i64, i64)
declare i64 @PyGILState_GetThisThreadState()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyObject_CallFunction(i64, [2 x i8]*, ...)
declare void @PyErr_Fetch(i64*, i64*, i64*)
declare void @PyErr_Restore(i64, i64, i64)
declare void @PyErr_NormalizeException(i64*, i64*, i64*)
declare void @Py_DecRef(i64)

; The 64-bit word number %index at an address.
define internal i64 @get(i64 %address, i64 %index) {
  %words = inttoptr i64 %address to i64*
  %word = getelementptr i64, i64* %words, i64 %index
  %value = load volatile i64, i64* %word
  ret i64 %value
}

define internal void @set(i64 %address, i64 %index, i64 %value) {
  %words = inttoptr i64 %address to i64*
  %word = getelementptr i64, i64* %words, i64 %index
  store volatile i64 %value, i64* %word
  ret void
}

; The address of the pair in @ranges that some bytes meet, or 0.
define internal i64 @find_range(i64 %start, i64 %length) {
entry:
  %end = add i64 %start, %length
  %first = load volatile i64, i64* @ranges
  %count = load volatile i64, i64* @range_count
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next, %compare]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %compare, label %none
compare:
  %next = add i64 %index, 1
  %offset = mul i64 %index, 16
  %pair = add i64 %first, %offset
  %low = call i64 @get(i64 %pair, i64 0)
  %high = call i64 @get(i64 %pair, i64 1)
  %starts_before = icmp ult i64 %start, %high
  %ends_after = icmp ugt i64 %end, %low
  %meets = and i1 %starts_before, %ends_after
  br i1 %meets, label %found, label %loop
found:
  ret i64 %pair
none:
  ret i64 0
}

; Call @handler with the interpreter's lock. An exception that the interrupted code had set is kept.
; Returns 1 if @on_error has raised too, as it may while Python shuts down.
define internal i64 @call_python(i64 %event) {
entry:
  %type = alloca i64
  %value = alloca i64
  %traceback = alloca i64
  %lock = call i32 @PyGILState_Ensure()
  call void @PyErr_Fetch(i64* %type, i64* %value, i64* %traceback)
  %old_type = load i64, i64* %type
  %old_value = load i64, i64* %value
  %old_traceback = load i64, i64* %traceback
  %handler = load i64, i64* @handler
  %result = call i64 (i64, [2 x i8]*, ...) @PyObject_CallFunction(i64 %handler, [2 x i8]* @takes_number, i64 %event)
  call void @Py_DecRef(i64 %result)
  %has_raised = icmp eq i64 %result, 0
  br i1 %has_raised, label %raised, label %done
raised:
  call void @PyErr_Fetch(i64* %type, i64* %value, i64* %traceback)
  call void @PyErr_NormalizeException(i64* %type, i64* %value, i64* %traceback)
  %error = load i64, i64* %value
  %on_error = load i64, i64* @on_error
  %format = bitcast [4 x i8]* @takes_object to [2 x i8]*
  %none = call i64 (i64, [2 x i8]*, ...) @PyObject_CallFunction(i64 %on_error, [2 x i8]* %format, i64 %error)
  call void @Py_DecRef(i64 %none)
  call void @Py_DecRef(i64 %error)
  %error_type = load i64, i64* %type
  call void @Py_DecRef(i64 %error_type)
  %error_traceback = load i64, i64* %traceback
  call void @Py_DecRef(i64 %error_traceback)
  %has_failed = icmp eq i64 %none, 0
  %one_if_failed = zext i1 %has_failed to i64
  br label %done
done:
  %failure = phi i64 [0, %entry], [%one_if_failed, %raised]
  call void @PyErr_Restore(i64 %old_type, i64 %old_value, i64 %old_traceback)
  call void @PyGILState_Release(i32 %lock)
  ret i64 %failure
}

; Have a new thread call Python, and wait 0.2 s for that. Returns whether it has ended.
define internal i1 @call_python_with_patience(i64 %event) {
entry:
  %thread = alloca i64
  %time = alloca [2 x i64]
  %deadline = ptrtoint [2 x i64]* %time to i64
  %failure = call i32 @pthread_create(i64* %thread, i64 0, i64 (i64)* @call_python, i64 %event)
  %has_started = icmp eq i32 %failure, 0
  br i1 %has_started, label %wait, label %late
wait:
  call i32 @clock_gettime(i32 0, i64 %deadline)
  %seconds = call i64 @get(i64 %deadline, i64 0)
  %nanoseconds = call i64 @get(i64 %deadline, i64 1)
  %later = add i64 %nanoseconds, 200000000
  %carry = udiv i64 %later, 1000000000
  %end_seconds = add i64 %seconds, %carry
  %end_nanoseconds = urem i64 %later, 1000000000
  call void @set(i64 %deadline, i64 0, i64 %end_seconds)
  call void @set(i64 %deadline, i64 1, i64 %end_nanoseconds)
  %helper = load i64, i64* %thread
  %timeout = call i32 @pthread_timedjoin_np(i64 %helper, i64 0, i64 %deadline)
  %has_ended = icmp eq i32 %timeout, 0
  br i1 %has_ended, label %ended, label %leave
leave:
  call i32 @pthread_detach(i64 %helper)
  br label %late
ended:
  ret i1 true
late:
  ret i1 false
}

; Tell Python of an `Event` (see traps.py), and return its field `must_step`.
define internal i64 @tell(i64 %kind, i64 %address, i64 %length, i64 %write, i64 %instruction, i64 %registers) {
entry:
  %errno = call i32* @__errno_location()
  %old_errno = load i32, i32* %errno
  %event = call i64 @calloc(i64 9, i64 8)
  %thread = call i64 @pthread_self()
  call void @set(i64 %event, i64 0, i64 %kind)
  call void @set(i64 %event, i64 1, i64 %address)
  call void @set(i64 %event, i64 2, i64 %length)
  call void @set(i64 %event, i64 3, i64 %write)
  call void @set(i64 %event, i64 4, i64 %instruction)
  call void @set(i64 %event, i64 5, i64 %registers)
  call void @set(i64 %event, i64 6, i64 %thread)
  %state = call i64 @PyGILState_GetThisThreadState()
  %is_worker = icmp eq i64 %state, 0
  br i1 %is_worker, label %worker, label %python_thread
python_thread:
  %failure = call i64 @call_python(i64 %event)
  %has_failed = icmp ne i64 %failure, 0
  br i1 %has_failed, label %unanswered, label %answered
worker:
  %has_answer = call i1 @call_python_with_patience(i64 %event)
  br i1 %has_answer, label %answered, label %unanswered
answered:
  %must_step = call i64 @get(i64 %event, i64 8)
  call void @free(i64 %event)
  store i32 %old_errno, i32* %errno
  ret i64 %must_step
unanswered:
  ; The event is not freed, since Python may still read it.
  call void @set(i64 %event, i64 7, i64 1)
  %pair = call i64 @find_range(i64 %address, i64 %length)
  %is_guarded = icmp ne i64 %pair, 0
  br i1 %is_guarded, label %open, label %go_on
open:
  %low = call i64 @get(i64 %pair, i64 0)
  %high = call i64 @get(i64 %pair, i64 1)
  %size = sub i64 %high, %low
  call i32 @mprotect(i64 %low, i64 %size, i32 3)
  br label %go_on
go_on:
  store i32 %old_errno, i32* %errno
  ret i64 0
}

; Give a signal that is not ours to the older handler. Should that hand it back, the default one comes next.
define internal void @pass_on(i32 %signal, i1 %comes_again) {
entry:
  %actions = load i64, i64* @older_actions
  %index = zext i32 %signal to i64
  %action = call i64 @get(i64 %actions, i64 %index)
  call i32 @sigaction(i32 %signal, i64 %action, i64 0)
  call void @set(i64 %action, i64 0, i64 0)
  br i1 %comes_again, label %done, label %send
send:
  call i32 @raise(i32 %signal)
  br label %done
done:
  ret void
}

; SIGSEGV. The registers start 40 bytes into the context: 16 is RIP, 17 the flags and 19 the fault's cause.
define void @on_fault(i32 %signal, i64 %info, i64 %context) {
entry:
  %code_word = call i64 @get(i64 %info, i64 1)
  %code = trunc i64 %code_word to i32
  %is_fault = icmp sgt i32 %code, 0
  %is_forbidden = icmp eq i32 %code, 2  ; SEGV_ACCERR
  %address = call i64 @get(i64 %info, i64 2)
  %pair = call i64 @find_range(i64 %address, i64 1)
  %is_guarded = icmp ne i64 %pair, 0
  %registers = add i64 %context, 40
  %cause = call i64 @get(i64 %registers, i64 19)
  %fetch = and i64 %cause, 16
  %is_data = icmp eq i64 %fetch, 0
  %is_forbidden_data = and i1 %is_forbidden, %is_data
  %is_ours = and i1 %is_forbidden_data, %is_guarded
  br i1 %is_ours, label %ours, label %other
ours:
  %write = and i64 %cause, 2
  %instruction = call i64 @get(i64 %registers, i64 16)
  %must_step = call i64 @tell(i64 0, i64 %address, i64 1, i64 %write, i64 %instruction, i64 %registers)
  %trap_flag = shl i64 %must_step, 8
  %flags = call i64 @get(i64 %registers, i64 17)
  %new_flags = or i64 %flags, %trap_flag
  call void @set(i64 %registers, i64 17, i64 %new_flags)
  ret void
other:
  ; Another thread may have lifted the guard since the fault, so the instruction gets a second try.
  %last_address = atomicrmw xchg i64* @retried_address, i64 %address seq_cst
  %is_first_try = icmp ne i64 %last_address, %address
  %may_be_lifted = and i1 %is_forbidden, %is_first_try
  br i1 %may_be_lifted, label %retry, label %crash
retry:
  ret void
crash:
  call void @pass_on(i32 %signal, i1 %is_fault)
  ret void
}

@retried_address = global i64 0

; SIGTRAP, which comes after one instruction if the trap flag (256) is set.
define void @on_step(i32 %signal, i64 %info, i64 %context) {
entry:
  %registers = add i64 %context, 40
  %flags = call i64 @get(i64 %registers, i64 17)
  %new_flags = and i64 %flags, -257
  %is_ours = icmp ne i64 %flags, %new_flags
  br i1 %is_ours, label %ours, label %other
ours:
  call void @set(i64 %registers, i64 17, i64 %new_flags)
  call i64 @tell(i64 2, i64 0, i64 0, i64 0, i64 0, i64 0)
  ret void
other:
  call void @pass_on(i32 %signal, i1 false)
  ret void
}

; Tell Python of each of %count (address, length) pairs that meets guarded memory. Returns whether any does.
define internal i1 @tell_of_buffers(i64 %buffers, i64 %count, i64 %write) {
entry:
  %range_count = load volatile i64, i64* @range_count
  %has_guards = icmp ne i64 %range_count, 0
  br i1 %has_guards, label %loop, label %none
loop:
  %index = phi i64 [0, %entry], [%next, %look], [%next, %guarded]
  %has_told = phi i1 [false, %entry], [%has_told, %look], [true, %guarded]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %look, label %done
look:
  %next = add i64 %index, 1
  %offset = mul i64 %index, 16
  %buffer = add i64 %buffers, %offset
  %address = call i64 @get(i64 %buffer, i64 0)
  %length = call i64 @get(i64 %buffer, i64 1)
  %pair = call i64 @find_range(i64 %address, i64 %length)
  %is_guarded = icmp ne i64 %pair, 0
  br i1 %is_guarded, label %guarded, label %loop
guarded:
  call i64 @tell(i64 1, i64 %address, i64 %length, i64 %write, i64 0, i64 0)
  br label %loop
done:
  ret i1 %has_told
none:
  ret i1 false
}

; Call a function of the C library, with the arguments %a to %f, that reads or writes a list of buffers.
define internal i64 @call_with_buffers(i64 %function, i64 %buffers, i64 %count, i64 %write,
                                       i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) {
entry:
  %callee = inttoptr i64 %function to i64 (i64, i64, i64, i64, i64, i64)*
  %is_guarded = call i1 @tell_of_buffers(i64 %buffers, i64 %count, i64 %write)
  br i1 %is_guarded, label %guarded, label %plain
plain:
  %result = call i64 %callee(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  %errno = call i32* @__errno_location()
  %error = load i32, i32* %errno
  %has_failed = icmp eq i64 %result, -1
  %is_bad_address = icmp eq i32 %error, 14  ; EFAULT
  %may_have_met_guard = and i1 %has_failed, %is_bad_address
  br i1 %may_have_met_guard, label %look_again, label %done
look_again:
  ; Another thread may have raised a guard while the call was blocked.
  %is_guarded_now = call i1 @tell_of_buffers(i64 %buffers, i64 %count, i64 %write)
  br i1 %is_guarded_now, label %guarded, label %done
guarded:
  %guarded_result = call i64 %callee(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  call i64 @tell(i64 2, i64 0, i64 0, i64 0, i64 0, i64 0)
  ret i64 %guarded_result
done:
  ret i64 %result
}

; The four ways in which such a function names its buffers. traps.py adds a caller of one for each function.

define internal i64 @call_with_buffer(i64 %function, i64 %address, i64 %length, i64 %write,
                                      i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) {
  %pair = alloca [2 x i64]
  %buffers = ptrtoint [2 x i64]* %pair to i64
  call void @set(i64 %buffers, i64 0, i64 %address)
  call void @set(i64 %buffers, i64 1, i64 %length)
  %result = call i64 @call_with_buffers(i64 %function, i64 %buffers, i64 1, i64 %write,
                                        i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  ret i64 %result
}

define internal i64 @like_write(i64 %function, i64 %write, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) {
  %result = call i64 @call_with_buffer(i64 %function, i64 %b, i64 %c, i64 %write,
                                       i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  ret i64 %result
}

define internal i64 @like_fwrite(i64 %function, i64 %write, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) {
  %length = mul i64 %b, %c
  %result = call i64 @call_with_buffer(i64 %function, i64 %a, i64 %length, i64 %write,
                                       i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  ret i64 %result
}

define internal i64 @like_writev(i64 %function, i64 %write, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) {
  %int = trunc i64 %c to i32
  %count = sext i32 %int to i64
  %result = call i64 @call_with_buffers(i64 %function, i64 %b, i64 %count, i64 %write,
                                        i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  ret i64 %result
}

define internal i64 @like_sendmsg(i64 %function, i64 %write, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) {
  %buffers = call i64 @get(i64 %b, i64 2)
  %count = call i64 @get(i64 %b, i64 3)
  %result = call i64 @call_with_buffers(i64 %function, i64 %buffers, i64 %count, i64 %write,
                                        i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  ret i64 %result
}
