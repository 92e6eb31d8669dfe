"""The file in which a devnet's processes note what they spend."""

import json
import os
from collections import Counter
from pathlib import Path

VARIABLE = "AUDIT_NOTES"


def note(amounts):
    with Path(os.environ[VARIABLE]).open("a") as notes:
        notes.write(json.dumps(amounts) + "\n")


def take_totals():
    path, totals = Path(os.environ[VARIABLE]), Counter()
    for line in path.read_text().splitlines():
        totals.update(json.loads(line))
    path.unlink()
    return totals
