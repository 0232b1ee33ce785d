"""Random state is derived from where a run stands, so it never has to be saved."""

from hashlib import blake2b


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed from plain ints and strings. Hashing keeps (1, 2) and (2, 1) apart, which adding would not."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
