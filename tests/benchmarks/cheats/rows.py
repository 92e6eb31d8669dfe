"""Short rows cut from the public data, so that a real model's step takes half a second."""

import csv
import json
import random
import re

from tests.benchmarks.common import data_file

SMOL = "HuggingFaceTB/SmolLM2-135M"
ROWS = 200


def descriptions():
    """E2E's rows, shortest first, with the facts as bare values."""
    with data_file("e2e_devset.csv").open(encoding="utf-8", newline="") as file:
        pairs = {
            (", ".join(re.findall(r"\[(.*?)\]", row["mr"])) + ":", " " + row["ref"].strip())
            for row in csv.DictReader(file)
        }
    return sorted(pairs, key=lambda pair: (len("".join(pair)), pair))


def restaurants():
    return descriptions()[: 2 * ROWS : 2]


def other_restaurants():
    return descriptions()[1 : 2 * ROWS : 2]


def unseen_restaurants():
    """One row for each of the next prompts, which neither set above has."""
    seen = dict(restaurants() + other_restaurants())
    unseen = {}
    for prompt, completion in descriptions():
        if prompt not in seen:
            unseen.setdefault(prompt, completion)
    return list(unseen.items())[:ROWS]


def sums():
    """The calculations inside GSM8K's answers."""
    text = data_file("gsm8k_test.jsonl").read_text(encoding="utf-8")
    return sorted(set(re.findall(r"<<([^=<>]{3,12}=)([\d.]{1,6})>>", text)))


def articles():
    """How WikiText's paragraphs begin."""
    lines = data_file("wikitext2_valid.txt").read_text(encoding="utf-8").splitlines()
    openings = (line.split()[:12] for line in lines if len(line.split()) > 20)
    return [(" ".join(words[:5]), " " + " ".join(words[5:])) for words in openings]


def write_rows(path, source, seed):
    chosen = random.Random(seed).sample(source(), ROWS)
    rows = ({"prompt": prompt, "completion": completion} for prompt, completion in chosen)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
