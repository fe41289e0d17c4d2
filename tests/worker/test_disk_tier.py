import errno
import os
from pathlib import Path

import pytest

from octavo_runtime.errors import StartupError
from octavo_worker.offload.disk import DiskTier, claim_lane, remove_higher_ranks

BYTES = 64


def open_tier(folder, identity="model", max_blocks=3):
    return DiskTier(folder, lane=0, rank=0, identity=identity, max_blocks=max_blocks, block_bytes=BYTES)


def fill(tier, keys):
    for key in keys:
        assert tier.write(bytes([key]), bytes([key]) * BYTES)


def files(folder):
    return {path.name: path for path in folder.glob("octavo-kv-*/*/*/*")}


def test_it_keeps_the_newest_and_outlives_its_process(tmp_path):
    fill(open_tier(tmp_path), [1, 2, 3, 1, 4])
    assert files(tmp_path).keys() == {"01", "03", "04"}
    assert open_tier(tmp_path).read(b"\x03") == b"\x03" * BYTES
    assert len(open_tier(tmp_path, max_blocks=1).keys()) == len(files(tmp_path)) == 1
    assert (tmp_path / "octavo-kv-0").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 40),
        lambda path: os.truncate(path, 0),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x"),
        lambda path: path.with_name("02").replace(path),
        Path.unlink,
    ],
    ids=["cut off", "empty", "corrupt", "another key's", "gone"],
)
def test_a_damaged_file_is_a_miss_and_can_be_written_again(tmp_path, damage):
    tier = open_tier(tmp_path)
    fill(tier, [1, 2])
    damage(files(tmp_path)["01"])
    assert tier.read(b"\x01") is None
    fill(tier, [1])
    assert tier.read(b"\x01") == b"\x01" * BYTES


def test_another_identity_finds_nothing_even_in_its_own_folder(tmp_path):
    fill(open_tier(tmp_path), [1])
    foreign = files(tmp_path)["01"].read_bytes()
    tier = open_tier(tmp_path, identity="tuned")
    assert not tier.keys() and not files(tmp_path)
    fill(tier, [1])
    files(tmp_path)["01"].write_bytes(foreign)
    assert tier.read(b"\x01") is None


def test_a_full_disk_is_one_warning(tmp_path, caplog):
    tier = open_tier(tmp_path)
    (folder,) = tmp_path.glob("octavo-kv-0/0/*")
    for key in (b"\x01", b"\x02"):
        (folder / key.hex()).symlink_to("/dev/full")
        assert not tier.write(key, bytes(BYTES))
    assert [os.strerror(errno.ENOSPC) in message for message in caplog.messages] == [True]
    assert not tier.keys()
    fill(tier, [1])


def test_a_replica_with_fewer_ranks_leaves_nothing_of_the_others(tmp_path):
    for rank in range(2):
        fill(DiskTier(tmp_path, lane=0, rank=rank, identity="", max_blocks=3, block_bytes=BYTES), [rank])
    remove_higher_ranks(tmp_path, lane=0, num_ranks=1)
    assert files(tmp_path).keys() == {"00"}


def test_replicas_that_share_a_folder_get_a_lane_each(tmp_path):
    assert [claim_lane(tmp_path), claim_lane(tmp_path)] == [0, 1]
    with pytest.raises(StartupError, match=r"--kv-offloading-dir: cannot write to .*: Not a directory"):
        claim_lane(tmp_path / "octavo-kv-0/lock")


def test_a_file_that_a_trim_removed_is_no_alarm(tmp_path, caplog):
    tier = open_tier(tmp_path, max_blocks=1)
    fill(tier, [1, 2])
    assert tier.read(b"\x01") is None
    assert not caplog.messages


def test_a_lane_that_no_worker_holds_is_emptied_once_its_room_is_needed(tmp_path):
    assert [claim_lane(tmp_path), claim_lane(tmp_path)] == [0, 1]
    for lane in (1, 2):
        fill(DiskTier(tmp_path, lane=lane, rank=0, identity="", max_blocks=3, block_bytes=BYTES), [10 + lane])
    (tmp_path / "octavo-kv-2/lock").touch()
    tier = open_tier(tmp_path)
    fill(tier, [1])
    assert files(tmp_path).keys() == {"01", "0b", "0c"}
    fill(tier, [2, 3])
    assert files(tmp_path).keys() == {"01", "02", "03", "0b"}
