"""The cases of tests/model that take a device. Groups of files run at once, each in its own pytest."""

import subprocess
import sys
from xml.etree import ElementTree

from benchmarks.gpu.stage import ROOT, Context, require

_GROUPS = [["goldens", "policy", "exploring"], ["kinds"], ["update"], ["memory_options"]]
_SMALL_GROUPS = [["goldens", "exploring"]]


def run(context: Context) -> None:
    processes = {}
    for group in _SMALL_GROUPS if context.options.small else _GROUPS:
        results = context.scratch / f"test_{group[0]}.xml"
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
        command += ["-k", context.options.device, f"--junitxml={results}", f"--basetemp={results.with_suffix('')}"]
        processes[results] = subprocess.Popen([*command, *(f"tests/model/test_{name}.py" for name in group)], cwd=ROOT)

    passed, skipped, failed = 0, 0, []
    for results, process in processes.items():
        # Code 1 is for failed tests. Code 5 is for no test at all, as when torch cannot use the GPU.
        if (code := process.wait()) not in (0, 1) or not results.exists():
            failed.append(f"{results.stem}: pytest exited with code {code}")
        else:
            for case in ElementTree.parse(results).iter("testcase"):
                tags = {child.tag for child in case}
                if tags & {"failure", "error"}:
                    failed.append(f"{case.get('classname')}.{case.get('name')}")
                skipped += "skipped" in tags
                passed += not tags & {"failure", "error", "skipped"}
        context.record(passed=passed, skipped=skipped, failed=failed)
    require(not failed, f"These failed: {', '.join(failed)}.")
    require(passed, "Every test was skipped.")
