"""Random numbers as pure functions of a key and a counter.

Stored runs resume through these functions, so their results must never change. That is why they use integer arithmetic
only, and none of NumPy's generators, whose streams may differ between releases.
"""

from typing import Any

import numpy as np

_SLAB = 1 << 15  # values hashed at a time: they stay in the cache, and the temporaries stay small
_ROUNDS = 6


def hashed(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """64 random bits for each counter: the SplitMix64 sequence that starts at `key`, read at those places."""
    bits = counters.astype(np.uint64, order="C")
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.asarray(key, np.uint64)
    flat = bits.reshape(-1)
    for at in range(0, len(flat), _SLAB):
        slab = flat[at : at + _SLAB]
        slab ^= slab >> np.uint64(30)
        slab *= np.uint64(0xBF58476D1CE4E5B9)
        slab ^= slab >> np.uint64(27)
        slab *= np.uint64(0x94D049BB133111EB)
        slab ^= slab >> np.uint64(31)
    return bits


def below(key: int, counters: np.ndarray, limits: int | np.ndarray) -> np.ndarray:
    """For each counter an integer in [0, limit)."""
    bits = hashed(key, counters)
    bits >>= np.uint64(1)
    return np.remainder(bits.view(np.int64), limits, out=bits.view(np.int64))


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of integers from 0 up. Sorting each key with its place packed in is several times as fast."""
    place_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + place_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.int64)
    packed <<= place_bits
    packed |= np.arange(len(keys), dtype=np.min_scalar_type(-len(keys) - 1))
    packed.sort()
    packed &= (1 << place_bits) - 1
    return packed


def random_order(key: int, counters: np.ndarray) -> np.ndarray:
    """The order that shuffles `counters`. Equal counters end up together, in the order that they had."""
    bits = hashed(key, counters)
    bits >>= np.uint64(32)
    return stable_order(bits)


def permuted(keys: np.ndarray, places: np.ndarray, sizes: np.ndarray, which: Any = ...) -> np.ndarray:
    """Where each of `places` goes in the permutation of range(size) that its key names, without building that.

    A swap-or-not shuffle: each round pairs x with (pivot - x) mod size, and a coin that both share swaps them or not.
    That leaves a few values in place, so a last round swaps every pair. Where many places share a permutation, `keys`
    and `sizes` may hold it once, and `which` says for each row of `places` which row of theirs it has.
    """
    small = np.min_scalar_type(-int(np.max(sizes, initial=1)) - 1)  # a window's places fit a byte, and pass quicker
    places, own_sizes, sign = places.astype(small), sizes.astype(small)[which], 8 * small.itemsize - 1
    for turn in range(_ROUNDS + 1):
        bits = hashed(turn, keys)
        partners = (((bits >> np.uint64(33)).view(np.int64) * sizes) >> 31).astype(small)[which] - places
        partners += own_sizes & (partners >> sign)
        if turn < _ROUNDS:
            coins = hashed(bits[which], np.maximum(places, partners)).view(np.int64) < 0
            places = places + (partners - places) * coins
    return partners.astype(np.int64)
