"""One device's memory: the driver's view, and a caching allocator on top of it."""

from __future__ import annotations

MIB = 2**20
GIB = 2**30


def _round_up(nbytes, multiple):
    return max(1, -(-int(nbytes) // multiple)) * multiple


def _segment_size(nbytes):
    if nbytes <= MIB:
        return 2 * MIB
    return 20 * MIB if nbytes < 10 * MIB else _round_up(nbytes, 2 * MIB)


class Block:
    """An allocation. Like a tensor, it is freed when its last reference goes."""

    def __init__(self, nbytes, release):
        self.nbytes = nbytes
        self._release = release

    def free(self):
        release, self._release = self._release, None
        if release is not None:
            release()

    __del__ = free


class _Segment:
    def __init__(self, size, small):
        self.size = size
        self.small = small  # Requests up to 1 MiB have a pool of their own.
        self.gaps = {0: size}  # The size of each free stretch, by its offset.

    @property
    def is_used(self):
        return self.gaps.get(0) != self.size

    def take(self, offset, size):
        rest = self.gaps.pop(offset) - size
        if rest:
            self.gaps[offset + size] = rest

    def give_back(self, offset, size):
        size += self.gaps.pop(offset + size, 0)
        start = next((start for start, gap in self.gaps.items() if start + gap == offset), offset)
        self.gaps[start] = offset + size - start


class Allocator:
    def __init__(self, total_bytes):
        self.total_bytes = total_bytes
        self.outside_bytes = 0
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        self.num_alloc_retries = 0
        self.num_ooms = 0
        self._segments = []
        # A collection can free a block in the middle of a search, so segments learn of it afterwards.
        self._freed = []
        self._peaks = dict.fromkeys(self._levels(), 0)
        #: The peaks since the start, which no reset touches.
        self.highest = dict(self._peaks)

    @property
    def driver_free_bytes(self):
        return self.total_bytes - self.reserved_bytes - self.outside_bytes

    def allocate(self, nbytes):
        """Return a block, or None when even a flush of the cache leaves too little."""
        size = _round_up(nbytes, 512)
        self._return_freed()
        place = self._best_gap(size) or self._new_segment(size)
        if place is None:
            self.num_alloc_retries += 1
            self.release_free_segments()
            place = self._new_segment(size)
        if place is None:
            self.num_ooms += 1
            return None
        segment, offset = place
        segment.take(offset, size)
        self.allocated_bytes += size
        self._update_peaks()

        def release():
            self._freed.append((segment, offset, size))
            self.allocated_bytes -= size

        return Block(size, release)

    def allocate_outside(self, nbytes):
        """Take memory straight from the driver, which cannot flush the cache."""
        if nbytes > self.driver_free_bytes:
            return None
        self.outside_bytes += nbytes

        def release():
            self.outside_bytes -= nbytes

        return Block(nbytes, release)

    def release_free_segments(self):
        self._return_freed()
        before = self.reserved_bytes
        self._segments = [segment for segment in self._segments if segment.is_used]
        self.reserved_bytes = sum(segment.size for segment in self._segments)
        return before - self.reserved_bytes

    def reset_peaks(self):
        self._peaks = self._levels()

    def stats(self):
        self._update_peaks()
        stats = {
            name: {"all": {"current": level, "peak": self._peaks[name]}}
            for name, level in self._levels().items()
        }
        return {**stats, "num_alloc_retries": self.num_alloc_retries, "num_ooms": self.num_ooms}

    def _return_freed(self):
        while self._freed:
            segment, offset, size = self._freed.pop()
            segment.give_back(offset, size)

    def _levels(self):
        self._return_freed()
        pinned_bytes = sum(segment.size for segment in self._segments if segment.is_used)
        return {
            "allocated_bytes": self.allocated_bytes,
            "active_bytes": self.allocated_bytes,
            "reserved_bytes": self.reserved_bytes,
            "inactive_split_bytes": pinned_bytes - self.allocated_bytes,
        }

    def _update_peaks(self):
        for name, level in self._levels().items():
            if level > self._peaks[name]:
                self._peaks[name] = level
                self.highest[name] = max(level, self.highest[name])

    def _best_gap(self, size):
        fits = [
            (gap, segment, offset)
            for segment in self._segments
            if segment.small == (size <= MIB)
            for offset, gap in segment.gaps.items()
            if gap >= size
        ]
        return min(fits, key=lambda fit: fit[0])[1:] if fits else None

    def _new_segment(self, size):
        segment = _Segment(_segment_size(size), small=size <= MIB)
        if segment.size > self.driver_free_bytes:
            return None
        self._segments.append(segment)
        self.reserved_bytes += segment.size
        return segment, 0
