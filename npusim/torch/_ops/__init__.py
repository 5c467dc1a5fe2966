"""The device's operators.

Nearly all share one kernel (`kernel`), which queues the CPU's kernel as a task. What it needs to know of a
call is worked out once for each signature (`planning`), by trying the call on stand-ins (`rehearsal`).
`registry` says which operators get that kernel, and which get one of their own.
"""
