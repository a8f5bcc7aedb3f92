import pytest

from bench.chart import CHART, PAGE, Tables, beside_floors, draw


def test_the_chart_is_that_of_the_tables():
    assert CHART.read_text() == draw(PAGE.read_text()), "run `python -m bench.chart` in tests/"


def test_a_bar_is_its_rows_time_over_its_floor():
    row = "| `decode` | V4, one sequence, 8K | 1,500 ms a token, 9 × floor | 500 ms |\n"
    first = f"| | Figure | Measured | Floor |\n|---|---|---|---|\n{row}\n"
    assert beside_floors(Tables(first + PAGE.read_text()))[0].ratio == 3


def test_a_row_that_has_gone_is_named():
    with pytest.raises(LookupError, match="A decoded token"):
        draw(PAGE.read_text().replace("A decoded token", "A token"))
