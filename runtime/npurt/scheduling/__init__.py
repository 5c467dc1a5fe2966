"""Running the tasks that have been issued.

executor  how a task runs: it is submitted, gets an engine, and completes
schedule  what a policy has to decide, which is every choice that hardware could make
timed     the policy in which tasks run when the profile says
untimed   the lazy, eager and random policies
"""
