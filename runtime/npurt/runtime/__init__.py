"""The calls that a program makes on a simulation.

runtime     `Runtime`, which makes the parts below and connects them
issuing     giving work to streams
waiting     waiting for it
allocating  device and pinned memory; `heaps` is the driver below the allocators
host_work   what the host does itself
hand_overs  order between threads; `turns` is for that which cannot be seen
events      markers in streams
calls       what every call does first
options     what a simulation is made from
current     which runtime a call goes to
"""
