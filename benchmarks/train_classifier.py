"""Train the tree ensembles of eulerdb.matching, and report on the scenes that they did not see.

    train_classifier.py CACHE_DIRECTORY [--leave-kinds-out]

The cache holds the generated images (8 GB) and their statistics. After a change to a statistic,
delete its *.pairs and *.edited files. `--leave-kinds-out` writes no model: it trains repeatedly,
each time without some kinds of edit, and tests on those kinds.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import print_table
from edits import EDIT_KINDS
from sklearn.ensemble import HistGradientBoostingClassifier
from training_pairs import load_edited_pairs, load_pairs
from training_scenes import DATA_SETS, TEST_FOLDS, compute_fold, group_holidays, group_receipts

from eulerdb.matching.classifier import LEAF, MODELS_PATH, TreeEnsemble

ORIGINALITY_SETS = ["bsds500", "wang", "holidays", "products", "screenshots", "receipts", "forms"]
# Kinds of edit that leave no trace of which image came first.
REVERSIBLE_KINDS = {"mirror", "rotate_right_angle", "shrink", "enlarge", "stretch"}
# Weights of the pairs that are not copies. Real captures count more than simulated ones.
NEGATIVE_WEIGHTS = {
    "holidays": 3,
    "receipts": 3,
    "animals": 2,
    "exposures": 0.5,
    "handheld": 0.7,
    "tripod": 0.5,
}
EDITED_NEGATIVE_WEIGHT = 0.3
PHOTO_SETS = {"wang", "more wang", "holidays", "ukbench"}
KIND_FOLD_COUNT = 8


def train_ensemble(examples, tree_count, leaf_count, **options):
    """`examples` are (row, label, weight)."""
    rows, labels, weights = map(np.array, zip(*examples))
    rows = rows.astype(np.float32)
    settings = {"max_features": 0.2, "max_bins": 127, "l2_regularization": 1, "random_state": 0}
    model = HistGradientBoostingClassifier(
        max_iter=tree_count, max_leaf_nodes=leaf_count, early_stopping=False, **settings | options
    ).fit(rows, labels, sample_weight=weights)
    # scikit-learn has no public export of these trees, so the result is checked against it.
    trees = [predictor.nodes for (predictor,) in model._predictors]
    nodes, sizes = np.concatenate(trees), [len(tree) for tree in trees]
    offsets = np.concatenate([tree["right"] - np.arange(len(tree)) for tree in trees])
    values = np.where(nodes["is_leaf"], nodes["value"], nodes["num_threshold"])
    values[: sizes[0]] += trees[0]["is_leaf"] * model._baseline_prediction.item()
    rounded = values.astype(np.float32)  # down, so that float32 inputs take the same branches
    rounded = np.where(rounded > values, np.nextafter(rounded, -np.inf), rounded)
    ensemble = TreeEnsemble(
        np.cumsum([0, *sizes[:-1]]),
        np.where(nodes["is_leaf"], LEAF, nodes["feature_idx"]).astype(np.int16),
        rounded,
        np.where(nodes["is_leaf"], 0, offsets).astype(np.uint8),
    )
    errors = compute_log_odds(ensemble, rows[::20]) - model.decision_function(rows[::20])
    assert np.abs(errors).max() < 1e-3
    return ensemble


def compute_log_odds(ensemble, rows):
    return np.array([ensemble.compute_log_odds(row) for row in rows])


def get_weight(pair):
    if pair.relation == "copy":
        # A warped document, or a warp with further edits, is not separable from another capture.
        is_separable = len(pair.kinds) == 1 and pair.data_set in PHOTO_SETS
        return 1 if is_separable or "warp_locally" not in pair.kinds else 0
    return NEGATIVE_WEIGHTS.get(pair.data_set, 1) * (EDITED_NEGATIVE_WEIGHT if pair.kinds else 1)


def train_copy_model(pairs, tree_count=500, leaf_count=24, **options):
    pairs = [pair for pair in pairs if get_weight(pair)]
    examples = [(row, p.relation == "copy", get_weight(p)) for p in pairs for row in p.rows]
    return train_ensemble(examples, tree_count, leaf_count, **options)


def train_variant_model(pairs):
    """Of pairs that are not copies. Documents of two templates are too alike to be negatives."""
    examples = [
        (row, pair.relation == "variant", 1)
        for pair in pairs
        if pair.relation == "variant" or (not pair.relation and pair.data_set != "receipts")
        for row in pair.rows[:1]
    ]
    return train_ensemble(examples, 120, 16)


def predict_pairs(ensemble, pairs):
    """Whether the model accepts any alignment of each pair."""
    return np.array([(compute_log_odds(ensemble, pair.rows) >= 0).any() for pair in pairs])


def report_relations(models, pairs):
    predictions = defaultdict(list)
    copies, variants = (predict_pairs(models[name], pairs) for name in ("copy", "variant"))
    for pair, is_copy, is_variant in zip(pairs, copies, variants):
        is_edited = pair.relation != "copy" and bool(pair.kinds)
        truth = f"{pair.relation or 'unrelated'}{', edited' if is_edited else ''}"
        predictions[truth, pair.data_set].append(0 if is_copy else 1 if is_variant else 2)
    rows = [
        (*key, len(classes), *(f"{classes.count(index) / len(classes):.3f}" for index in range(3)))
        for key, classes in sorted(predictions.items())
    ]
    print_table("Held-out pairs", ["Truth", "Set", "Pairs", "Copy", "Variant", "Neither"], rows)


def report_unseen_kinds(training_pairs, test_pairs):
    rows, results = [], []
    for kinds in (set(EDIT_KINDS[start::KIND_FOLD_COUNT]) for start in range(KIND_FOLD_COUNT)):
        model = train_copy_model([pair for pair in training_pairs if kinds.isdisjoint(pair.kinds)])
        pairs = [p for p in test_pairs if p.data_set == "bsds500" and kinds.issuperset(p.kinds)]
        is_found = predict_pairs(model, pairs)
        results += is_found.tolist()
        for kind in sorted(kinds):
            recall = is_found[[pair.kinds == (kind,) for pair in pairs]].mean()
            rows += [(kind, f"{recall:.3f}")] if recall < 1 else []
    rows.append((f"all {len(results)} pairs", f"{np.mean(results):.3f}"))
    print_table("BSDS500, on kinds of edit left out of training", ["Edit", "Recall"], rows)


def train_originality_model(pairs):
    """A pair with only reversible edits is entered with both labels, so that it scores 0.5."""
    examples = []
    for pair in pairs:
        labellings = [(1, 0), (0, 1)] if REVERSIBLE_KINDS.issuperset(pair.kinds) else [(1, 0)]
        for labels in labellings:
            examples += [(*example, 1 / len(labellings)) for example in zip(pair.rows, labels)]
    return train_ensemble(examples, 250, 16)


def report_originality(model, pairs):
    results = defaultdict(list)
    for pair in pairs:
        if pair.data_set == "bsds500" and not REVERSIBLE_KINDS.issuperset(pair.kinds):
            forward, backward = compute_log_odds(model, pair.rows)
            for key in (*pair.kinds, "all kinds"):
                results[key].append(forward > backward)
    rows = [(kind, len(right), f"{np.mean(right):.3f}") for kind, right in sorted(results.items())]
    print_table("BSDS500: the original is preferred to its edit", ["Edit", "Pairs", "Share"], rows)


def split_pairs(pairs):
    return ([p for p in pairs if (p.fold in TEST_FOLDS) == is_test] for is_test in (False, True))


def write_held_out_names():
    names = defaultdict(list)
    for data_set, groups in (("holidays", group_holidays()), ("receipts", group_receipts())):
        for name, paths in groups.items():
            names[data_set] += [path.name for path in paths if compute_fold(name) in TEST_FOLDS]
    Path(__file__).with_name("held_out.json").write_text(json.dumps(names) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--leave-kinds-out", action="store_true")
    arguments = parser.parse_args()
    (cache_directory := arguments.cache_directory).mkdir(parents=True, exist_ok=True)
    pairs = [pair for name in DATA_SETS for pair in load_pairs(name, cache_directory)]
    training_pairs, test_pairs = split_pairs(pairs)
    if arguments.leave_kinds_out:
        report_unseen_kinds(training_pairs, test_pairs)
        return
    print(f"{len(training_pairs)} training pairs, {len(test_pairs)} test pairs")
    models = {
        "copy": train_copy_model(training_pairs),
        "variant": train_variant_model(training_pairs),
    }
    report_relations(models, test_pairs)

    pairs = [pair for name in ORIGINALITY_SETS for pair in load_edited_pairs(name, cache_directory)]
    training_pairs, test_pairs = split_pairs(pairs)
    models["originality"] = train_originality_model(training_pairs)
    report_originality(models["originality"], test_pairs)

    arrays = {
        f"{name}_{field}": array
        for name, model in models.items()
        for field, array in model._asdict().items()
    }
    np.savez_compressed(MODELS_PATH, **arrays)
    write_held_out_names()


if __name__ == "__main__":
    main()
