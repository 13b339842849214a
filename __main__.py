"""The `cmbn` command. Each script at the top of the repository is a subcommand."""

import argparse
import sys
from collections.abc import Sequence

import cmbn
from cmbn import detect, export, train, val
from cmbn.commands import anchors, check, info, partial
from cmbn.commands.darknet import cli

SUBCOMMANDS = {"train": train, "detect": detect, "val": val, "export": export}
SUBCOMMANDS |= {"check": check, "anchors": anchors, "info": info, "detector": cli, "partial": partial}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "cmbn", description=cmbn.__doc__, epilog="`cmbn SUBCOMMAND --help` lists its flags."
    )
    parser.add_argument("--version", action="version", version=f"cmbn {cmbn.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="SUBCOMMAND", required=True)
    for name, script in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=script.__doc__)
    subcommand = parser.parse_args(arguments[:1] or ["--help"]).subcommand
    status: int = SUBCOMMANDS[subcommand].main(arguments[1:], f"cmbn {subcommand}")
    return status


if __name__ == "__main__":
    sys.exit(main())
