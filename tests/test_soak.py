"""A short run of what `./dev soak` does a million times."""

from harness import BIN
from soak import soak


def test_no_answer_is_lost_cut_or_corrupt_under_a_fault_every_half_second() -> None:
    report = soak(BIN, on_sim=True, requests=20_000, fault_every=0.5, seed=1)
    assert (report["whole"], report["lost"], report["cut"], report["corrupt"]) == (20_000, 0, 0, 0)
    # A run that disturbed nothing would pass too.
    assert report["moves"]["pod_lost"] > 0
    assert report["moves"]["pod_draining"] > 0
