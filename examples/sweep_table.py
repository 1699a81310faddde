"""One Markdown table from the results.json of several run folders. Exits with 1 if any has none."""

import json
import sys
from pathlib import Path
from statistics import fmean

folders = [Path(argument) for argument in sys.argv[1:]]
rates, warnings = [], {}
print("\n| Recipe | Success | 95% interval | Episodes | Checkpoint |\n|---|---|---|---|---|")
for folder in folders:
    name = folder.name.replace("|", "\\|")
    if not (folder / "results.json").exists():
        print(f"| {name} | failed | | | |")
        continue
    results = json.loads((folder / "results.json").read_text())
    scored = results["checkpoint"]["path"].replace("|", "\\|")
    low, high = results["interval"]
    print(f"| {name} | {results['success_rate']:.1%} | {low:.0%} to {high:.0%} | {results['count']} | {scored} |")
    rates.append(results["success_rate"])
    warnings |= dict.fromkeys(results["warnings"])
if len(rates) == len(folders):
    print(f"| Mean | {fmean(rates):.1%} | | | |")
print("", *warnings, sep="\n")
sys.exit(len(rates) < len(folders))
