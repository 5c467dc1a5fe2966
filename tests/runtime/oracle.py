"""Happens-before by brute force: every task keeps all its ancestors, and every access all its bytes."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(eq=False)
class Life:
    address: int
    size: int
    stream: object
    # The accesses to the freed blocks of its pool that could have held it.
    candidates: list = field(default_factory=list)
    # Whether some of its block has been handed out again.
    reused: bool = False
    recorded: set = field(default_factory=set)


@dataclass
class Access:
    task: int
    stream: object
    life: Life
    addresses: set
    write: bool

    def counts_as_candidate(self):
        """Another stream's access always does. One by the pool's own does until its block is handed out again."""
        return self.stream != self.life.stream or not self.life.reused


class Oracle:
    """A task is one bit, and a set of tasks is an integer. `verdict` gathers the kinds of race met."""

    def __init__(self):
        self.next_task = 1
        self.host = 0
        self.tails = defaultdict(int)
        self.accesses = []
        self.freed = defaultdict(list)
        self.verdict = set()

    def conflicts(self, stream, reads, writes):
        """The unordered accesses that a task on `stream`, or the host if that is None, would race with."""
        before = self.host | self.tails[stream]
        for touched, write in ((reads, False), (writes, True)):
            kind = "stream-race" if stream else "host-write-in-flight" if write else "host-read-before-sync"
            for life, addresses in touched:
                met = [old for old in self.accesses if (write or old.write) and old.addresses & addresses]
                if write:
                    met += [old for old in life.candidates if old.counts_as_candidate()]
                racing = [old for old in met if not old.task & before]
                in_this_life = {old.stream for old in racing if old.life is life}
                for old in racing:
                    yield kind if old.stream in in_this_life else "reuse-after-free", old

    def unordered_in_pool(self, stream):
        """The accesses that `stream` could race with in a new block of its own pool, wherever that lands."""
        before = self.host | self.tails[stream]
        return [old for old in self.freed[stream] if not old.task & before]

    def touch(self, stream, reads=(), writes=()):
        self.verdict |= {kind for kind, _ in self.conflicts(stream, reads, writes)}
        if stream is not None:
            task, self.next_task = self.next_task, self.next_task * 2
            self.tails[stream] |= self.host | task
            for touched, write in ((reads, False), (writes, True)):
                self.accesses += (Access(task, stream, life, set(where), write) for life, where in touched)

    def allocate_pinned(self, address, size):
        """Pinned blocks of one size are a pool."""
        return Life(address, size, None, list(self.freed[size]))

    def allocate(self, address, size, stream):
        for old in self.accesses:
            old.life.reused |= (
                old.life.address < address + size and address < old.life.address + old.life.size
            )
        return Life(address, size, stream, [old for old in self.freed[stream] if old.life.size >= size])

    def free(self, life):
        finished = 0
        for stream in life.recorded:
            finished |= self.tails[stream]
        for old in self.accesses:
            if old.task & finished:
                old.addresses = {at for at in old.addresses if not 0 <= at - life.address < life.size}
            elif old.life is life:
                self.freed[life.stream or life.size].append(old)
