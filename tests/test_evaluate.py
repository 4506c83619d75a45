from collections import Counter

import numpy as np
import pytest
from helpers import create_points

import eulerdb
from eulerdb.evaluation.labels import resolve_labels

KEYS = ["/p/cats/é 1.jpg", "/p/cats/2.jpg", "/p/dogs/2.jpg", "/p/dogs/a,b.jpg"]
LABELS = dict(zip(KEYS, ["cat", "cat", "dog", "dog"]))
ROWS = [["é 1.jpg", "cat"], ["cats/2.jpg", "Ｃat. "], ["dogs\\2.jpg", "dog"], ['"a,b.jpg"', "dog"]]


def test_scores_match_a_worked_example(db, collection_name):
    points = create_points(db, collection_name, np.array([[0.0], [1], [3], [7], [15]]))
    evaluation = points.evaluate(dict(enumerate("aabab")), 2, queries=[0, 2])
    # From 0 the order is a b a b, and from 2 it is a a a b.
    assert evaluation.scores[0][:4] == (
        "v",
        (1 / 2 + 0) / 2,
        pytest.approx(((1 + 2 / 3) / 2 + 1 / 4) / 2),
        1,
    )


@pytest.mark.parametrize(("max_scanned_images", "expected_scans"), [(10_000, 8), (40, 5), (1, 3)])
def test_keypoint_scans_are_limited_by_image_count(
    db, collection_name, monkeypatch, max_scanned_images, expected_scans
):
    photos, rng = db.collection(collection_name, ["colour", "sift"]), np.random.default_rng(0)
    photos.ingest({str(n): rng.integers(0, 256, (64, 64, 3), np.uint8) for n in range(8)})
    search, scan_counts = photos.search, Counter()

    def count_scans(*, feature, plan, **options):
        scan_counts.update([feature] if plan == "scan" else [])
        return search(feature=feature, plan=plan, **options)

    monkeypatch.setattr(photos, "search", count_scans)
    monkeypatch.setattr("eulerdb.evaluation.scores._MAX_SCANNED_IMAGES", max_scanned_images)
    photos.evaluate({str(n): n % 2 for n in range(8)})
    assert scan_counts == {"colour": 8, "sift": expected_scans, None: expected_scans}


def test_directories_are_labels_and_advice_keeps_precision(
    db, collection_name, run_command, data_directory, tmp_path
):
    for object_id in (1, 2, 3):
        (tmp_path / str(object_id)).mkdir()
        for pose in range(0, 72, 8):
            (tmp_path / str(object_id) / f"{pose}.png").symlink_to(
                data_directory / "coil20" / f"obj{object_id}__{pose}.png"
            )
    db.collection(collection_name).ingest(tmp_path)
    _, (evaluation,), _ = run_command("evaluate", "-k", 3, "--queries", 12, "--json")
    scores = {score["feature"]: score for score in evaluation["scores"]}
    assert (evaluation["labels"], len(scores), scores["euler"]["recall"]) == (3, 7, 1)
    assert (
        evaluation["kept_precision"]
        >= scores["default"]["precision"] - 0.005
        > scores["euler"]["precision"]
    )
    assert {"sift", "euler"} < set(evaluation["keep"]) != scores.keys() - {"default"}
    assert "Keep euler" in run_command("evaluate", tmp_path, "--queries", 2)[1]
    assert run_command("evaluate", tmp_path / "1")[0] == 2


@pytest.mark.parametrize(
    ("preamble", "delimiter", "line_end", "encoding"),
    [
        ("", ",", "\n", "utf-8"),
        ("file,label\n", ",", "\r\n", "utf-8-sig"),
        ("sep=;\nMy photos;\n;\nDatei;Art\n", ";", "\r\n", "utf-8"),
        ("Name\tClass\n", "\t", "\r\n", "utf-16"),
        ("", ", ", "\r", "utf-8"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, preamble, delimiter, line_end, encoding):
    text = preamble + "".join(delimiter.join(row) + "\n" for row in ROWS) + delimiter + "\n"
    (tmp_path / "labels.csv").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert resolve_labels(KEYS, tmp_path / "labels.csv") == LABELS


@pytest.mark.parametrize("row", ["{},cat;pet", "{};cat,pet", '"{}"|cat,pet', "{},\tcat"])
def test_delimiter_is_the_one_next_to_the_keys(tmp_path, row):
    (tmp_path / "labels.csv").write_text("\n".join(map(row.format, KEYS[:2])), "utf-8")
    expected = dict.fromkeys(KEYS[:2], row[row.index("cat") :])
    assert resolve_labels(KEYS, tmp_path / "labels.csv") == expected


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("é 1.jpg,cat".encode("cp1252"), "save it as UTF-8"),
        (b"2.jpg,cat", "matches several keys"),
        (b"cats/2.jpg,cat\nabsent.jpg,dog", "row 2: 'absent.jpg' is not in"),
        (b"cats/2.jpg,cat\ncats/2.jpg,dog", "second label"),
        (b"cats/2.jpg,cat,2020", "which column"),
        (b"", "no column"),
    ],
)
def test_invalid_label_file_names_the_cause(tmp_path, content, reason):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(eulerdb.Error, match=reason):
        resolve_labels(KEYS, tmp_path / "labels.csv")
