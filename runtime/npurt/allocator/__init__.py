"""The caching allocators. They deal only in integers and a `Backend`, so simulation and replay share them.

rules, config   what the platform fixes, and what users may tune
blocks          segments, blocks and the free lists
segments        the memory held of the device, and the counting and logging of each driver call
caching         placement: which block serves a request, and when the cache grows or shrinks
expandable      placement inside address ranges that are mapped page by page
stats, history  the counters and the event log that users read; `summary` prints the counters
diagnosis       why memory ran out, or is being wasted
pinned          the allocator of page-locked host memory
"""
