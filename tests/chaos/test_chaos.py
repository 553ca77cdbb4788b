"""A few dozen of the schedules that `./dev chaos` runs by the thousand."""

from collections import Counter

import pytest

from chaos.schedules import run_schedules

pytestmark = pytest.mark.busy


def test_every_answer_is_undisturbed_or_ends_in_an_error_that_its_schedule_explains() -> None:
    results = list(run_schedules(range(100), jobs=6))

    failures = [result for result in results if isinstance(result, str)]
    assert not failures, "\n".join(failures)
    # Schedules that disturbed nothing would pass too.
    tally = sum(results, Counter[str]())
    assert {"whole", "hung up", "admission_closed", "shutdown", "workers lost", "exit 0", "exit 3"} <= set(tally)
    assert {"moves between pods", "moves between other engines", "with slow loads"} <= set(tally)
