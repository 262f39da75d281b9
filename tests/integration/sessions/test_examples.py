"""The two examples of sessions, as their users run them."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support.components import PROJECT
from tests.support.package_index import PASSWORD, serving_index

pytestmark = pytest.mark.slow


def run_example(stack, name, *arguments):
    command = [sys.executable, PROJECT / "examples" / f"{name}.py", *arguments]
    return subprocess.check_output(command, env=os.environ | stack.env, text=True)


def write_sales(path, rows):
    random = np.random.default_rng(0)
    days = pd.date_range("2026-01-01", periods=90).strftime("%Y-%m-%d")
    sales = pd.DataFrame(
        {
            "date": random.choice(days, rows),
            "region": random.choice(["North", "North", "South"], rows),
            "customer": np.char.add("Customer number ", random.integers(0, 9999, rows).astype(str)),
            "amount": random.integers(1, 500, rows),
        }
    )
    sales.to_csv(path, index=False)
    return sales


@pytest.mark.timeout(400)
def test_an_analyst_loads_200_mb_once_and_survives_a_cross_join_and_an_endless_loop(stack, tmp_path):
    copies, part = 10, write_sales(tmp_path / "part.csv", 510_000)
    heading, rows = (tmp_path / "part.csv").read_text().split("\n", 1)
    (tmp_path / "sales.csv").write_text(f"{heading}\n{rows * copies}")
    assert (tmp_path / "sales.csv").stat().st_size > 200_000_000

    printed = run_example(stack, "interpreter", tmp_path / "sales.csv", tmp_path / "out")

    assert [printed.count(text) for text in ('"out_of_memory"', '"timeout"', '"exit_code": 0')] == [
        1,
        1,
        10,
    ], printed
    assert "Looking for a refund." in printed
    assert "[image 1: image/png]" in printed
    assert "5,100,000 sales, most in North." in printed
    assert (tmp_path / "out/chart.png").read_bytes().startswith(b"\x89PNG")
    monthly = pd.read_excel(tmp_path / "out/monthly.xlsx", index_col=0)
    assert monthly.to_numpy().sum() == copies * part["amount"].sum()


def test_a_coding_agent_installs_fixes_serves_and_returns_a_diff(start_stack, tmp_path):
    with serving_index(tmp_path / "index") as index:
        index.add_wheel("inflection", {"inflection.py": "def pluralize(word): return word + 's'"})
        printed = run_example(start_stack(env=index.env), "coding_agent")
        assert any(".whl" in path for path, _ in index.storage.requests)

    assert printed.startswith("Fixed. The server says: 5 apples cost 20 euros.\n")
    changes = [line for line in printed.splitlines() if line.startswith(("+", "-"))]
    assert [line[0] + line.split()[-1] for line in changes[:2]] == ["-a/prices.py", "+b/prices.py"]
    assert ["count + 4" in changes[2], "count * 4" in changes[3], len(changes)] == [True, True, 4]
    assert PASSWORD not in printed
