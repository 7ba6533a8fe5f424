"""Reads the reports that scripts/test gathers, lists what did not pass, and ends with the totals."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree


class Result(NamedTuple):
    outcome: str
    name: str
    reason: str = ""


def result_of(case: ElementTree.Element) -> Result:
    name = ".".join(dict.fromkeys([case.get("classname", ""), case.get("name", "")])).strip(".")
    skipped = case.find("skipped")
    if case.find("failure") is not None or case.find("error") is not None:
        return Result("failed", name)
    if skipped is not None:
        # GoogleTest puts the place of the skip on a line before the reason.
        return Result("skipped", name, skipped.get("message", "").strip().split("\n", 1)[-1])
    return (
        Result("skipped", name, "disabled") if case.get("status") in ("notrun", "disabled") else Result("passed", name)
    )


def is_told_by_googletest(program: ElementTree.Element) -> bool:
    """Whether a CTest entry's own report has its outcome. A program that crashed wrote none."""
    output = program.findtext("system-out", "")
    return "[  PASSED  ]" in output and (result_of(program).outcome != "failed" or "[  FAILED  ]" in output)


def results(reports: Path) -> Iterator[Result]:
    for report in [reports / "ctest.xml", *sorted(reports.glob("gtest/*.xml")), reports / "pytest.xml"]:
        if not report.exists():
            yield Result("failed", f"{report.stem}, which left no report")
            continue
        for case in ElementTree.parse(report).iter("testcase"):
            if not (report.name == "ctest.xml" and is_told_by_googletest(case)):
                yield result_of(case)


def main(reports: Path) -> int:
    everything = list(results(reports))
    skipped = defaultdict(list)
    for result in everything:
        if result.outcome == "skipped":
            skipped[result.reason].append(result.name)
    for reason, names in skipped.items():
        print(f"SKIPPED: {reason}", *names, sep="\n  ")
    for result in everything:
        if result.outcome == "failed":
            print(f"FAILED: {result.name}")
    totals = Counter(result.outcome for result in everything)
    print(f"{totals['passed']} passed, {totals['failed']} failed, {totals['skipped']} skipped")
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
