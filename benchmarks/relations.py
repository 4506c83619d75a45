"""Copies, variants and unrelated images, told apart through the public API.

    relations.py [--save FILE] [--earlier FILE] [--sets NAME...]

Every image of a set of distinct pictures is searched for in that set, by file and by key. Then
BSDS500 photos are searched for after each kind of edit in edits.py. `--save` writes the false
copies to a file. `--earlier` reads such a file, as written under another release, and reports
how many of its pairs are variants.
"""

import argparse
import io
import json
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from common import DATA, print_table
from edits import EDIT_KINDS, STRONG_EDITS, apply_edits
from PIL import Image

import eulerdb

DISTINCT_SETS = ["holidays", "receipts", "cards", "exposures", "fixed-camera"]
SPLIT = Path(__file__).with_name("held_out.json")  # train_classifier.py writes it
LIBRARY_SIZE = 400


def get_relation(hit):
    return "copy" if hit.copy else getattr(hit, "relation", "similar")


def find_relations(collection, paths, is_by_key):
    """Return {(name, other name): relation} for the hits of each of `paths`."""
    relations = {}
    for path in paths:
        hits = collection.search(key=str(path), k=30) if is_by_key else collection.search(path, 30)
        names = ((Path(hit.key).name, hit) for hit in hits if hit.key != str(path))
        relations |= {(path.name, name): get_relation(hit) for name, hit in names}
    return relations


def format_share(count, total):
    return f"{count}/{total} ({count / total:.1%})" if total else ""


def measure_distinct_sets(database, set_names, earlier_copies):
    held_out, rows, false_copies = json.loads(SPLIT.read_text()), [], {}
    for name in set_names:
        paths = sorted((DATA / "distinct" / name).iterdir())
        (collection := database.collection(name)).ingest(paths)
        parts = {"all": {path.name for path in paths}}
        parts |= {"held out": set(held_out[name])} if name in held_out else {}
        for mode in ("file", "key"):
            relations = find_relations(collection, paths, mode == "key")
            copies = [pair for pair, relation in relations.items() if relation == "copy"]
            false_copies[f"{name} {mode}"] = copies
            for part, names in parts.items():
                earlier = [
                    tuple(p) for p in earlier_copies.get(f"{name} {mode}", []) if p[0] in names
                ]
                variant_count = sum(relations.get(pair) == "variant" for pair in earlier)
                copy_share = format_share(len({first for first, _ in copies} & names), len(names))
                rows.append(
                    (name, part, mode, copy_share, format_share(variant_count, len(earlier)))
                )
    header = [
        "Set",
        "Part",
        "Query",
        "Images with a false copy",
        "Earlier false copies, now variants",
    ]
    print_table("Distinct pictures", header, rows)
    return false_copies


def measure_edits(database, queries_per_kind):
    rng = np.random.default_rng(1)
    paths = rng.permutation(sorted((DATA / "bsds500").rglob("*.jpg"))).tolist()
    library, absent = paths[:LIBRARY_SIZE], paths[LIBRARY_SIZE:]
    (collection := database.collection("photos")).ingest(library)
    results, false_count, seconds = defaultdict(list), 0, defaultdict(list)
    for kind, is_strong in [*product(EDIT_KINDS, [False]), *product(STRONG_EDITS, [True])]:
        count = queries_per_kind * (4 if kind in STRONG_EDITS else 1)
        label = f"{kind}, strong" if is_strong else kind
        for path in [*rng.choice(library, count, False), *rng.choice(absent, count // 4, False)]:
            edited = apply_edits(Image.open(path).convert("RGB"), [kind], rng, is_strong)[0]
            edited.save(buffer := io.BytesIO(), "JPEG", quality=90)
            start = time.process_time()
            hits = collection.search(buffer.getvalue())
            seconds[path in library].append(time.process_time() - start)
            copies = {hit.key for hit in hits if hit.copy}
            false_count += len(copies - {str(path)})
            results[label] += [str(path) in copies] if path in library else []
    true_count = sum(map(sum, results.values()))
    rows = [
        (kind, format_share(sum(found), len(found)))
        for kind, found in results.items()
        if not all(found)
    ]
    rows.append(("all kinds", format_share(true_count, sum(map(len, results.values())))))
    print_table("Edits of BSDS500 (kinds without a miss are omitted)", ["Edit", "Recall"], rows)
    print(f"\nPrecision: {format_share(true_count, true_count + false_count)}")
    for has_copy, values in seconds.items():
        label = "with" if has_copy else "without"
        print(f"Median CPU time of a search {label} a copy: {1000 * np.median(values):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--sets", nargs="+", default=[*DISTINCT_SETS, "edits"])
    parser.add_argument("--queries-per-kind", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory) as database:
        if set_names := [name for name in arguments.sets if name != "edits"]:
            earlier = json.loads(arguments.earlier.read_text()) if arguments.earlier else {}
            false_copies = measure_distinct_sets(database, set_names, earlier)
            if arguments.save:
                arguments.save.write_text(json.dumps(false_copies))
        if "edits" in arguments.sets:
            measure_edits(database, arguments.queries_per_kind)


if __name__ == "__main__":
    main()
