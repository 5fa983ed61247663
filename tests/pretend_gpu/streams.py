"""Each thread's current device and stream, and the order of work between streams.

All work is done at once. A stream's clock says how much of each stream's work is certain to come before its
next operation, and a use of memory that the clock does not cover would be a race on a card.
"""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager

import torch

DEVICES = 2
contexts = set()
"""The devices on which this process has opened a context."""
counts = Counter()
"""The process's `operations` on a device so far, and its `waits` for one."""
ordering = threading.RLock()
_finished = {}
_streams = {}
_handles = itertools.count(1)


class _Thread(threading.local):
    may_wait = True
    in_call = False
    computing_on = None
    graph = None
    device = 0

    def __init__(self):
        self.streams = {}


this_thread = _Thread()


@contextmanager
def setting(name, value):
    before = getattr(this_thread, name)
    setattr(this_thread, name, value)
    try:
        yield
    finally:
        setattr(this_thread, name, before)


def index_of(device):
    """The index of a CUDA device, however it is named; None for the CPU."""
    if isinstance(device, int):
        return device
    kind, _, index = str(device or "cuda").partition(":")
    return None if kind != "cuda" else int(index) if index else this_thread.device


def _merge(clock, other):
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


class Event:
    def __init__(self, *_, **__):
        self.clock = {}

    def record(self, stream=None):
        with ordering:
            self.clock = dict((stream or current_stream()).caught_up())

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return True

    def synchronize(self, what="synchronize"):
        if not this_thread.may_wait:
            raise RuntimeError(f"{what} waits for the GPU, which is not permitted here")
        with ordering:
            counts["waits"] += 1
            _merge(_finished, self.clock)


class Stream(torch.Stream):
    """torch's own streams are not `blocking`: the default stream does not order itself with them."""

    def __new__(cls, *_, **__):
        return super().__new__(cls, device="cpu")

    def __init__(self, device=None, priority=0, *, blocking=False, is_default=False):
        self.index, self.blocking = index_of(device), blocking
        self.cuda_stream = 0 if is_default else next(_handles)
        self.key = self.index, self.cuda_stream
        self.clock = {self.key: 0}
        _streams[self.key] = self

    def __eq__(self, other):
        return self is other

    def __hash__(self):
        return id(self)

    @property
    def device(self):
        return torch.device("cuda", self.index)

    def caught_up(self):
        """The clock, after the waits that CUDA makes by itself."""
        contexts.add(self.index)
        if self.blocking:
            _merge(self.clock, default_stream(self.index).clock)
        elif not self.cuda_stream:
            for other in _blocking:
                if other.index == self.index:
                    _merge(self.clock, other.clock)
        return self.clock

    def follows(self, key, tick):
        return tick <= self.clock.get(key, 0) or tick <= _finished.get(key, 0)

    def is_capturing(self):
        return this_thread.graph is not None

    def wait_event(self, event):
        with ordering:
            _merge(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return True

    def synchronize(self, what="synchronize"):
        self.record_event().synchronize(what)


_defaults = [Stream(index, is_default=True) for index in range(DEVICES)]
_blocking = []


def blocking_stream():
    _blocking.append(Stream(blocking=True))
    return _blocking[-1]


def with_handle(handle, device=None):
    return _streams[index_of(device), handle]


def default_stream(device=None):
    return _defaults[index_of(device)]


def current_stream(device=None):
    index = index_of(device)
    return this_thread.streams.get(index) or _defaults[index]


def set_device(device):
    this_thread.device = index_of(device)
    contexts.add(this_thread.device)


def set_stream(stream):
    set_device(stream.index)
    this_thread.streams[stream.index] = stream


@contextmanager
def on_device(device):
    before = this_thread.device
    if (index := index_of(device)) is not None:
        set_device(index)
    try:
        yield
    finally:
        this_thread.device = before


@contextmanager
def on_stream(stream):
    """As torch's does, this ends by setting the stream of the device that was current, which opens it."""
    if stream is None:
        yield
        return
    before = current_stream(stream.index), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        for each in before:
            set_stream(each)


def synchronize(device=None):
    everything = Event()
    with ordering:
        for stream in list(_streams.values()):
            if stream.index == index_of(device):
                _merge(everything.clock, stream.caught_up())
    everything.synchronize()
