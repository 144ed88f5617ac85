"""The pool of ranks that the other tests share: it must hide no failure, and outlive none."""

import os
from contextlib import contextmanager

import pytest

from support.ranks import Pool

pytestmark = pytest.mark.cpu


@contextmanager
def fails_on_leaving(rank):
    yield
    raise ValueError("on leaving")


def note(rank, folder):
    rank.keep(fails_on_leaving)
    (folder / str(os.getpid())).touch()


def fails(rank):
    assert rank.number == 0, "on one rank"


def test_processes_are_reused_until_one_fails(tmp_path, request):
    pool = Pool()
    request.addfinalizer(pool.kill)
    for processes in (2, 4):
        for _ in range(2):
            pool.run(2, "cpu", note, tmp_path)
        assert len(list(tmp_path.iterdir())) == processes
        with pytest.raises(AssertionError, match=r"(?s)rank 1: .*on one rank" if processes == 2 else "on leaving"):
            pool.run(2, "cpu", fails) if processes == 2 else pool.close()
    assert not any(os.path.exists(f"/proc/{file.name}") for file in tmp_path.iterdir())
