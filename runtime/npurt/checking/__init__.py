"""The race checker. `Checker` is all that the rest of the runtime calls, and nothing else changes its state.

checker           judges each access as it is issued
lives             what is remembered of each allocation, and of the memory that it leaves behind
access_history    one stream's reads or writes, kept bounded and searchable by address
access_tree       the search where addresses do not help
host_accesses     the threads' own accesses to pinned memory
potential_reuse   races with freed blocks that an allocation could have been given
pinned_guards     accesses to pinned memory that call no hook
races             the kind of a conflict, and its words
"""
