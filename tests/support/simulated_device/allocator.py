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
        self.size_at_offset = {}

    def gaps(self):
        """Yield the size and offset of each free stretch."""
        cursor = 0
        for offset, size in [*sorted(self.size_at_offset.copy().items()), (self.size, 0)]:
            if offset > cursor:
                yield offset - cursor, cursor
            cursor = offset + size


class Allocator:
    def __init__(self, total_bytes):
        self.total_bytes = total_bytes
        self.outside_bytes = 0
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        self.num_alloc_retries = 0
        self.num_ooms = 0
        self._segments = []
        self._peaks = dict.fromkeys(self._levels(), 0)

    @property
    def driver_free_bytes(self):
        return self.total_bytes - self.reserved_bytes - self.outside_bytes

    def allocate(self, nbytes):
        """Return a block, or None when even a flush of the cache leaves too little."""
        size = _round_up(nbytes, 512)
        place = self._best_gap(size) or self._new_segment(size)
        if place is None:
            self.num_alloc_retries += 1
            self.release_free_segments()
            place = self._new_segment(size)
        if place is None:
            self.num_ooms += 1
            return None
        segment, offset = place
        segment.size_at_offset[offset] = size
        self.allocated_bytes += size
        self._update_peaks()

        def release():
            self.allocated_bytes -= segment.size_at_offset.pop(offset)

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
        before = self.reserved_bytes
        self._segments = [segment for segment in self._segments if segment.size_at_offset]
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

    def _levels(self):
        pinned_bytes = sum(segment.size for segment in self._segments if segment.size_at_offset)
        return {
            "allocated_bytes": self.allocated_bytes,
            "active_bytes": self.allocated_bytes,
            "reserved_bytes": self.reserved_bytes,
            "inactive_split_bytes": pinned_bytes - self.allocated_bytes,
        }

    def _update_peaks(self):
        self._peaks = {name: max(level, self._peaks[name]) for name, level in self._levels().items()}

    def _best_gap(self, size):
        fits = [
            (gap, segment, offset)
            for segment in self._segments
            if segment.small == (size <= MIB)
            for gap, offset in segment.gaps()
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
