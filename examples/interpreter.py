"""A code interpreter: the model loads a large CSV file once, and works on it from cell to cell.

    python examples/interpreter.py sales.csv results [MODEL]

With no MODEL, a scripted one plays the part and no key is needed. It makes the mistakes that models make,
and expects the columns `date`, `region`, `customer` and `amount`.
"""

import sys

from toolcell import Agent, Client, ScriptedModel, code_tools

PROMPT = "Analyse the sales file. Give me a chart of each region's monthly sales, and the figures as xlsx."
TOOLS = code_tools(packages=["pandas", "matplotlib", "openpyxl"], timeout=20)

CELLS = [
    "import glob, pandas as pd\nsales = pd.read_csv(glob.glob('*.csv')[0], parse_dates=['date'])",
    "sales.head()",
    "sales.describe()",
    "sales['region'] = sales['region'].astype('category')\nsales['region'].value_counts()",
    "pairs = sales.merge(sales, how='cross')",  # Far too large for the session's memory.
    "def top(column):\n    return sales.groupby(column)['amount'].sum().nlargest(3)",
    "top('customer')",
    "print('Looking for a refund.')\nwhile sales['amount'].iloc[0] > 0:\n    pass",  # It never ends.
    "monthly = sales.groupby([sales['date'].dt.to_period('M'), 'region'])['amount'].sum().unstack()",
    "monthly.plot(title='Monthly sales').figure.savefig('chart.png')",
    "monthly.rename(index=str).to_excel('monthly.xlsx')",
    "print(f'{len(sales):,} sales, most in {top(\"region\").index[0]}.', end='')",
]
SCRIPT = ScriptedModel(
    *[("run_python", {"code": cell}) for cell in CELLS], "{{result.stdout}} See chart.png and monthly.xlsx."
)


def main(csv: str, folder: str, model: str | None = None) -> None:
    with Client() as client:
        job = client.submit(Agent(model or SCRIPT, tools=[TOOLS]), PROMPT, files=[csv])
        for event in job.events():
            if event.type == "tool_result":
                print(event.result.for_model())
        result = job.result()
        print(result.error or result.text)
        print(f"Saved in {folder}:", *job.files.download(folder))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
