"""An analyst hands over a CSV file, and gets back a cleaned file and a chart.

    python examples/analyst.py sales.csv results [MODEL]

With no MODEL, a scripted one plays the part and no key is needed. Its code really runs, and it
expects the columns `date`, `region` and `amount`.
"""

import sys

from toolcell import Agent, Client, ScriptedModel, code_tools

PROMPT = "Clean the sales file into cleaned.csv, and chart each region's monthly sales in chart.png."
TOOLS = code_tools(packages=["pandas", "matplotlib"])

CLEAN = """
import glob
import pandas as pd

raw = pd.read_csv(glob.glob("*.csv")[0], dtype=str)
sales = raw.assign(
    date=pd.to_datetime(raw["date"], errors="coerce"),
    region=raw["region"].str.strip().str.title(),
    amount=pd.to_numeric(raw["amount"], errors="coerce"),
).dropna().drop_duplicates()
sales.to_csv("cleaned.csv", index=False)
print(f"Kept {len(sales):,} of {len(raw):,} rows.", end="")
"""

CHART = """
import pandas as pd

sales = pd.read_csv("cleaned.csv", usecols=["date", "region", "amount"], parse_dates=["date"])
monthly = sales.groupby([sales["date"].dt.to_period("M"), "region"])["amount"].sum().unstack()
monthly.plot(title="Monthly sales").figure.savefig("chart.png")
"""

STEPS = [
    ("run_python", {"code": CLEAN}),
    ("run_python", {"code": CHART}),
    ("read_file", {"path": "chart.png"}),
    "{{results[0].stdout}} They are in cleaned.csv, and the chart is in chart.png.",
]


def main(csv: str, folder: str, model: str | None = None) -> None:
    with Client() as client:
        job = client.submit(Agent(model or ScriptedModel(*STEPS), tools=[TOOLS]), PROMPT, files=[csv])
        result = job.result()
        print(result.error or result.text)
        print(f"Saved in {folder}:", *job.files.download(folder))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
