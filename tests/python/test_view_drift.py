"""At every commit, a materialized view equals its query. `python -m differential.drift` makes longer runs."""

import pytest

from differential.drift import VIEWS, drift


@pytest.mark.parametrize("seed", [1, 2])
def test_random_views_equal_their_queries_at_every_commit(seed, tmp_path):
    faults, totals = drift(seed, tmp_path)
    assert not faults, "\n".join(faults)
    assert totals["views"] > 0.7 * VIEWS
    assert totals["with rows"] > 0.5 * totals["compared"]
