"""The things that are simulated, and their state.

commands     what a piece of work is
tasks        one run of a command, and what it waits for
streams      queues of tasks on a device, and the order among them
host         a thread that issues work: its time and what it knows; `selection` is its current streams
devices      a device's engines, streams and task queues; `task_queue` and `link` are parts of one
trace        the record of what happened
instruments  how a tool watches a simulation
"""
