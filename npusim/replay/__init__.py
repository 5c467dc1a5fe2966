"""Replays a memory snapshot from a real run through the allocator, to compare settings without the hardware.

reader, loading   from a pickle of unknown origin to checked plain values
recording         from one device's events to the requests that the program made
start, restoring  the state with which a recording began, and rebuilding it
player, device    makes those requests of an allocator
fidelity          which platform and settings reproduce the recording, and how closely
comparison        what other settings would have done
study             both of those, for a whole snapshot
rendering         a study as the text that `npusim replay` prints
"""
