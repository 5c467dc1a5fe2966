import pytest

from npusim._support.files import replacing


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "out").write_bytes(b"good")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"good"]


def test_the_new_file_keeps_the_old_ones_permissions_and_may_have_the_longest_name(tmp_path):
    (path := tmp_path / ("x" * 255)).touch(0o600)
    with replacing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
