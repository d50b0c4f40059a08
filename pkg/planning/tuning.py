"""Every number that plans and checkpoints go by. Tests pass in others to get a certain plan."""

from __future__ import annotations

import dataclasses

_KB = 1 << 10
_MB = 1 << 20
_GB = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    # The strategies that may propose shares. If all of them decline, shares are by train.
    strategies: tuple[str, ...] = ("by_train", "by_group", "by_region")
    # The number of ranges in each pass, in place of the planner's own choice.
    ranges: int | None = None

    # Above these sizes, it is worth asking whether shares can own a reducer's groups.
    large_state: int = 8 * _MB
    large_kept: int = 32 * _MB
    # The caller merges no state above this size, if there is another way.
    largest_merged: int = 4 * _GB

    # A share is worth its start if it reads this much, and its merge if it reads this many states.
    share_bytes: int = 96 * _MB
    read_per_state: int = 64
    # Beyond this many shares, more are made only to keep each below a size that is soon redone.
    most_shares: int = 1024
    largest_share: int = 4 * _GB

    # A block, with what steps make of it, stays in the CPU's cache. So does the state of a piece.
    block_bytes: int = 4 * _MB
    piece_bytes: int = 256 * _KB
    # A group's constants and state serve this many trains before the next group has its turn.
    window_trains: int = 32
    # The small values that are gathered for one window.
    gathered_bytes: int = 32 * _MB
    # The decoded chunks that a share by region keeps.
    decoded_bytes: int = 32 * _MB

    # A run above this size is not in the page cache, and a store fetches it in whole blocks.
    large_run: int = 32 * _GB
    store_block: int = 4 * _MB
    # Such a run is worked on by a whole node, so it gets a share for each of this many workers.
    node_workers: int = 128

    # The node that prices refer to. Speeds are in bytes a second.
    reference_workers: int = 256
    idle_weight: float = 1 / 64
    share_seconds: float = 0.0013
    module_seconds: float = 0.0006  # To look up a share's rows in a module, and bind its ops.
    read_speed: float = 3e9
    decode_speed: float = 1e9
    fetch_speed: float = 3e9
    refill_speed: float = 10e9
    merge_speed: float = 1e9

    # Checkpoints commit this many seconds apart, or more to stay within their part of the time.
    commit_seconds: float = 10.0
    commit_part: float = 0.04
    # Their speed is a guess until a commit of this size has been timed.
    commit_speed: float = 400e6
    large_commit: int = 16 * _MB
    # Records stay in the head up to the first size, and a segment is closed at the second.
    head_bytes: int = 4 * _MB
    segment_bytes: int = 64 * _MB


DEFAULT = Tuning()
