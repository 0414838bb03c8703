"""Run benchmark suites, print their tables and save their rows as JSON."""

import argparse
import json
import sys
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.measure import OUTPUTS, in_fresh_process
from benchmarks.suites import SUITES, run_suite


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller jobs")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="public data; see benchmarks/README.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite is named {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    return arguments


def run_and_report(suite: str, quick: bool, data: Path | None) -> None:
    # Peers set process-wide switches (JAX's float64, torch's validation), so suites do not share a process.
    found = in_fresh_process(run_suite, suite, quick, data)
    if rows := report.with_ratios(found.result):
        print(report.markdown(suite, rows), f"The suite took {found.seconds:.0f} s.\n", sep="\n", flush=True)
        OUTPUTS.mkdir(parents=True, exist_ok=True)
        path = OUTPUTS / f"{suite}{'-quick' if quick else ''}.json"
        path.write_text(json.dumps(rows, indent=1, default=float))


def main() -> None:
    arguments = parse_arguments()
    failed = []
    for suite in arguments.suites or SUITES:
        try:
            run_and_report(suite, arguments.quick, arguments.data)
        except Exception:  # a full run is long: one broken suite should not cost the others
            traceback.print_exc()
            failed.append(suite)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
