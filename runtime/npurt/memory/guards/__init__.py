"""Seeing every access to some real pages, whatever code makes it. This needs Linux on x86-64.

protection    takes access to pages away, and gives it back
traps         turns the resulting signals, and system calls on such pages, into calls of Python
handlers      the first steps of that, which numba compiles when the first guard is raised
linking       sends the process's calls of the C library's input and output functions through `traps`
instructions  tells how many bytes a machine instruction touches
resuming      runs Python code when the interrupted Python instruction has ended
"""
