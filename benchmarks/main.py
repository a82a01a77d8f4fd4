"""Prints the tables of docs/benchmarks.md."""

import argparse
from pathlib import Path

import accuracy_tables
import network_tables
import node_tables
import speed_tables
from tables import CLIPS

TABLE_MODULES = (accuracy_tables, speed_tables, network_tables, node_tables)
SECTIONS = {name: function for module in TABLE_MODULES for name, function in module.SECTIONS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument(
        "data", type=Path, help=f"a directory with oxford_affine, scannet_pairs, euroc_v101_still, {', '.join(CLIPS)}"
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    args = parser.parse_args()
    if unknown_sections := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown_sections)}; choose from {', '.join(SECTIONS)}")
    for name in args.sections or SECTIONS:
        print(f"\n## {name}\n")
        for index, row in enumerate(SECTIONS[name](args.data)):
            print(f"| {' | '.join(row)} |" + ("" if index else "\n" + "|---" * len(row) + "|"), flush=True)


if __name__ == "__main__":
    main()
