"""A short run of what `./dev soak` does a million times."""

from harness import BIN
from soak import soak


def test_no_answer_is_lost_cut_or_corrupt_under_a_fault_every_half_second() -> None:
    report = soak(BIN, "sim", requests=20_000, fault_every=0.5, seed=1)
    assert (report["whole"], report["lost"], report["cut"], report["corrupt"]) == (20_000, 0, 0, 0)
    # A run that disturbed nothing would pass too.
    assert report["moves"]["pod_lost"] > 0
    assert report["moves"]["pod_draining"] > 0


def test_nor_on_fake_vllms_that_are_stock_have_the_plug_in_or_are_wrapped() -> None:
    report = soak(BIN, "fake-vllm", requests=10_000, fault_every=0.5, seed=1)
    assert (report["whole"], report["lost"], report["cut"], report["corrupt"]) == (10_000, 0, 0, 0)
    assert report["moves"]["pod_lost"] + report["moves"]["pod_aborted"] > 0
