import datetime
import operator
import random
from functools import reduce

import numpy as np
import psycopg
import pytest
from helpers import (
    assert_nearest,
    compute_distances,
    compute_recall,
    create_points,
    generate_embeddings,
)

import eulerdb
from eulerdb.store import filters, items, reads

SPECIAL_TEXT = 'it\'s {0} 100% \\ "x" $1 \0 \udce9 \ufffd0041'
RECORDS = {
    "a1": {"shop": "north", "price": 5, "tags": ["x", "y"], "day": "2024-01-31"},
    "a2": {"shop": "south", "price": 12.5, "sold": True, "day": "2024-02-01"},
    "a%": {"shop": "North", "price": "9", "sold": None, "size": {"w": 1, "h": 2}},
    "b1": {SPECIAL_TEXT: SPECIAL_TEXT},
    SPECIAL_TEXT: {},
}


@pytest.fixture(scope="module")
def shop(database_url):
    with eulerdb.connect(database_url) as db:
        points = db.collection("shop", [eulerdb.Vector("v", 1)])
        points.add_vectors(RECORDS, np.arange(5)[:, None], list(RECORDS.values()))
        yield points


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, list(RECORDS)),
        ({"shop": "north"}, ["a1"]),
        ({"shop": ["north", "south"]}, ["a1", "a2"]),
        ({"shop": []}, []),
        ({"shop": "north", "price": 12.5}, []),
        ({"price": 5.0}, ["a1"]),
        ({"price": range(200)}, ["a1"]),
        ({"price": {"$gte": 5, "$lt": 12.5}}, ["a1"]),
        ({"price": {"$gt": np.int64(5)}}, ["a2"]),
        ({"price": {"$lte": 100}}, ["a1", "a2"]),
        ({"day": {"$lt": datetime.date(2024, 2, 1)}}, ["a1"]),
        ({"shop": {"$prefix": "no"}}, ["a1"]),
        ({"shop": {"$ne": "north"}}, ["a2", "a%", "b1", SPECIAL_TEXT]),
        ({"shop": {"$nin": ["north", None]}}, ["a2", "a%"]),
        ({"sold": True}, ["a2"]),
        ({"sold": None}, ["a1", "a%", "b1", SPECIAL_TEXT]),
        ({"tags": {"$contains": "y"}}, ["a1"]),
        ({"tags": {"$eq": ["x"]}}, []),
        ({"size": {"$eq": {"h": 2, "w": 1}}}, ["a%"]),
        ({SPECIAL_TEXT: SPECIAL_TEXT}, ["b1"]),
        ({"$key": ["b1", SPECIAL_TEXT, "c"]}, ["b1", SPECIAL_TEXT]),
        ({"$key": {"$prefix": "a%"}}, ["a%"]),
        ({"$and": [{"shop": "north"}]}, ["a1"]),
        ({"$or": [{"shop": "north"}, {"sold": True}], "price": {"$gt": 5}}, ["a2"]),
        ({"$not": {"price": {"$gt": 5}}}, ["a1", "a%", "b1", SPECIAL_TEXT]),
        ({"price": {"$not": {"$gte": 5, "$lt": 6}}}, ["a2", "a%", "b1", SPECIAL_TEXT]),
        ({"$and": []}, list(RECORDS)),
        ({"$or": []}, []),
        ({"$key": {"$gt": "a1", "$lte": "b1"}}, ["a2", "b1"]),
    ],
    ids=ascii,
)
def test_conditions(shop, where, expected):
    for hits in (shop.search([0], where=where), shop.range([0], radius=9, where=where)):
        assert [(hit.key, hit.metadata) for hit in hits] == [
            (key, RECORDS[key]) for key in expected
        ]
    assert shop.count(where) == len(expected)
    assert list(shop.keys(where)) == sorted(expected)


@pytest.mark.parametrize(
    "where",
    [
        "shop = 1",
        {"a": {"gte": 1}},
        {"a": {}},
        {"a": {"$in": 1}},
        {"a": {"$gt": None}},
        {1: 1},
        {"$nor": [{"a": 1}]},
        {"$gt": 1},
        {"$or": [{"$shop": 1}]},
        {"$or": {"a": 1}},
        {"$and": ["a"]},
        {"$not": [{"a": 1}]},
        {"a": {"$not": {}}},
        {"a": {"$or": [1, 2]}},
        reduce(lambda where, _: {"$not": where}, range(100), {"a": 1}),
        {"a": reduce(lambda operand, _: {"$not": operand}, range(100), 1)},
        {"$or": [{"a": 1}] * 70_000},
        {"a": object()},
    ],
)
def test_invalid_filters_are_refused(shop, where):
    with pytest.raises(eulerdb.InputError):
        shop.search([0], where=where)


def test_a_filter_of_the_maximum_depth(shop):
    where = {"shop": "north"}
    for _ in range(filters.MAX_DEPTH):
        where = {"$key": {"$prefix": "a"}, "$or": [{"sold": True}, where]}
    assert shop.search([0], where=where).keys == list(shop.keys(where)) == ["a1", "a2"]


def test_filters_of_one_shape_are_compiled_once(shop):
    shop.search([0], where={"shop": "north", "price": {"$gt": 1}}, plan="filter")
    misses = reads._select_matching_ids.cache_info().misses
    hits = shop.search([0], where={"sold": True, "price": {"$gt": 7}}, plan="filter")
    assert (hits.keys, reads._select_matching_ids.cache_info().misses) == (["a2"], misses)


SCALARS = [1, 2.5, 7, "a", "ab", "b"]
ELEMENTS = [1, "a", None, [], ["a"], ["a", "b"], ["b", "a"], {}, {"x": 1}, {"x": 1, "y": 2}]
COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def match_value(value, condition):
    if not isinstance(condition, dict):
        condition = {"$in" if isinstance(condition, list) else "$eq": condition}

    def match_operator(name, operand):
        if name in COMPARISONS:
            types = str if isinstance(operand, str) else int | float
            return isinstance(value, types) and COMPARISONS[name](value, operand)
        return {
            "$eq": lambda: value == operand,
            "$ne": lambda: value != operand,
            "$in": lambda: value in operand,
            "$nin": lambda: value not in operand,
            "$prefix": lambda: isinstance(value, str) and value.startswith(operand),
            "$contains": lambda: isinstance(value, list) and operand in value,
            "$not": lambda: not match_value(value, operand),
        }[name]()

    return all(match_operator(*pair) for pair in condition.items())


def match_record(record, where):
    def match_clause(name, operand):
        if name in ("$and", "$or"):
            combine = all if name == "$and" else any
            return combine(match_record(record, branch) for branch in operand)
        if name == "$not":
            return not match_record(record, operand)
        return match_value(record.get(name), operand)

    return all(match_clause(*pair) for pair in where.items())


def generate_condition(rng):
    operands = {
        rng.choice(["$eq", "$ne"]): lambda: rng.choice(SCALARS + ELEMENTS),
        rng.choice(["$in", "$nin"]): lambda: rng.sample(SCALARS + ELEMENTS, rng.randrange(4)),
        rng.choice(list(COMPARISONS)): lambda: rng.choice(SCALARS),
        "$prefix": lambda: "a",
        "$contains": lambda: rng.choice(ELEMENTS),
        "$not": lambda: generate_condition(rng),
    }
    if rng.random() < 0.2:
        return rng.choice([*SCALARS, None, ["a", 7]])
    return {name: operands[name]() for name in rng.sample(list(operands), rng.choice([1, 1, 2]))}


def generate_where(rng, depth):
    def generate_operand(name):
        if name in ("$and", "$or"):
            return [generate_where(rng, depth - 1) for _ in range(rng.randrange(4))]
        if name == "$not":
            return generate_where(rng, depth - 1)
        return {"$prefix": rng.choice("123")} if name == "$key" else generate_condition(rng)

    names = ["p", "q", "$key", *(["$and", "$or", "$not"] if depth else [])]
    return {name: generate_operand(name) for name in rng.sample(names, rng.choice([1, 1, 2]))}


def test_random_filters_match_a_python_oracle(db, collection_name):
    rng = random.Random(0)
    values = [*SCALARS, *ELEMENTS, *([element] for element in ELEMENTS), ELEMENTS]
    records = [
        {field: rng.choice(values) for field in "pq" if rng.random() < 0.8} for _ in range(150)
    ]
    points = create_points(db, collection_name, np.arange(150)[:, None], metadata=records)
    contains_filters = [{"p": {"$contains": element}} for element in ELEMENTS]
    for where in contains_filters + [generate_where(rng, 3) for _ in range(300)]:
        expected = [
            str(key)
            for key, record in enumerate(records)
            if match_record(record | {"$key": str(key)}, where)
        ]
        assert points.range([0], radius=999, where=where).keys == expected, where
        assert points.search([0], 5, where=where).keys == expected[:5], where
        assert points.count(where) == len(expected), where


@pytest.fixture(scope="module", params=[4, 48])
def ranked_points(request, database_url):
    """`lot` is random. `height` follows the first axis, so its matches cluster in few leaves."""
    rows, queries = np.split(generate_embeddings(30_030, request.param), [30_000])
    fields = {
        "lot": np.random.default_rng(1).permutation(len(rows)),
        "height": rows[:, 0].argsort().argsort(),
    }
    metadata = [{"lot": lot, "height": height} for lot, height in zip(*fields.values())]
    with eulerdb.connect(database_url) as db:
        yield (
            create_points(db, f"ranked{request.param}", rows, metadata=metadata),
            rows,
            queries,
            fields,
        )


@pytest.mark.parametrize("field", ["lot", "height"])
@pytest.mark.parametrize("selectivity", [0.0001, 0.001, 0.01, 0.1, 0.5, 1])
def test_k_hits_at_the_stated_recall_at_any_selectivity(ranked_points, field, selectivity):
    points, rows, queries, fields = ranked_points
    eligible = fields[field] < selectivity * len(rows)
    where, k = {field: {"$lt": selectivity * len(rows)}}, min(10, eligible.sum())
    results = points.search_many(queries, where=where)
    assert all(eligible[int(hit.key)] for hits in results for hit in hits)
    assert compute_recall(results, rows, queries, k, eligible=eligible) >= (
        1 if rows.shape[1] <= 12 else 0.93
    )
    expected_distances = dict(
        zip(map(str, np.flatnonzero(eligible)), compute_distances(rows[eligible], queries[0]))
    )
    for plan in ("auto", "tree", "scan", "filter"):
        assert_nearest(
            points.search(queries[0], where=where, recall=1, plan=plan), expected_distances, 10
        )


@pytest.mark.parametrize(
    ("where", "index_condition"),
    [
        ({"lot": 7}, "metadata @>"),
        ({"lot": [7, 8]}, "metadata @> ANY"),
        ({"$or": [{"lot": 7}, {"height": 7}]}, "metadata @>"),
        ({"lot": {"$contains": [7]}}, "metadata @>"),
        ({"$key": ["7", "8"]}, "key = ANY"),
        ({"$key": {"$prefix": "777"}}, "key >="),
        ({"$key": {"$gt": "9998"}}, "key >"),
    ],
)
def test_selective_filters_use_an_index(ranked_points, sql_connection, where, index_condition):
    query = "SELECT id FROM eulerdb.collections WHERE name = %s"
    (collection_id,) = sql_connection.execute(query, [ranked_points[0].name]).fetchone()
    parsed = filters.Filter(where)
    statement = items._select_count(parsed.shape)
    parameters = {name: value.decode() for name, value in parsed.parameters.items()}
    values = statement.get_values(parameters | {"collection_id": collection_id})
    sql_connection.execute("VACUUM ANALYZE eulerdb.items")
    plan = psycopg.RawCursor(sql_connection).execute(f"EXPLAIN {statement.sql}", values).fetchall()
    assert any("Index Cond" in line and index_condition in line for (line,) in plan), plan


def test_the_planner_chooses_by_cost(ranked_points):
    points, _, queries, _ = ranked_points
    assert points.explain(queries[0], where={"lot": 7}).plan == "filter"
    assert points.explain(queries[0], where={"lot": {"$gte": 7}}).plan in ("tree", "probe")
    assert points.explain(queries[0], 29_000).plan in ("scan", "tree")
