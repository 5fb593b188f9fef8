"""Measure the manual's tables of bytes, instructions and accuracy. None needs an idle machine.

They read the models and the data in the folder that CIRCLET_CORPUS names.
"""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import accuracy_for_memory, int8_masters, microcontroller, plans
from benchmarks.outcome_common import Missing
from benchmarks.page import PAGES, Row, table, write_section


class Table(NamedTuple):
    page: str
    rows: Callable[[], Iterator[Row]]
    text_columns: int = 1


TABLES = {
    "budgets": Table("memory.md", plans.budgets, 2),
    "bands": Table("memory.md", microcontroller.bands),
    "narrow-weights": Table("memory.md", plans.narrow_weights, 2),
    "training-less": Table("memory.md", accuracy_for_memory.training_less),
    "predictions": Table("boards.md", microcontroller.predictions),
    "selections": Table("boards.md", microcontroller.selections, 2),
    "steps": Table("boards.md", microcontroller.steps, 2),
    "helium-steps": Table("helium.md", microcontroller.helium_steps, 2),
    "masters-clothes": Table("masters.md", int8_masters.clothes_accuracy, 3),
    "masters-digits": Table("masters.md", int8_masters.digits_accuracy, 3),
    "masters-exported": Table("masters.md", int8_masters.as_exported),
    "masters-board": Table("masters.md", int8_masters.on_the_board, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TABLES)}; by default, all")
    parser.add_argument("--update-docs", action="store_true", help="rewrite them in the manual")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}")
    logging.getLogger("circlet").setLevel(logging.ERROR)
    for name in options.names or TABLES:
        page, rows, text_columns = TABLES[name]
        try:
            text = table(rows(), text_columns)
        except Missing as error:
            sys.exit(f"{name}: {error}")
        print(f"{rows.__doc__}\n\n{text}\n", flush=True)
        if options.update_docs:
            write_section(PAGES / page, name, text)


if __name__ == "__main__":
    main()
