"""Random writes, rollbacks and reconnections, checked against brute force."""

import secrets

import numpy as np
import pytest
from helpers import assert_nearest, compute_distances, generate_embeddings
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import eulerdb
from eulerdb.index.kdtree import KDTree

seeds, counts = st.integers(0, 2**16), st.sampled_from([1, 3, 40, 150, 600])


class CollectionStateMachine(RuleBasedStateMachine):
    def __init__(self, engine, observer, feature):
        super().__init__()
        self.name, self.dim, self.connection = secrets.token_hex(), feature.dim, engine.connect()
        self.observer = observer.collection(self.name, [feature])
        rows = generate_embeddings(1500, self.dim)
        self.observer.add_vectors(range(1500), rows)
        self.committed = {str(key): (row, {}) for key, row in enumerate(rows)}
        self.query = rows[0]
        self.reopen_database(cache_mb=8)

    def teardown(self):
        self.connection.close()
        self.observer.drop()

    def sample_keys(self, seed, count):
        return [str(key) for key in np.random.default_rng(seed).choice(3000, count, replace=False)]

    @rule(seed=seeds, count=counts, shift=st.sampled_from([0, 0, 30]), ties=st.booleans())
    def add_or_replace(self, seed, count, shift, ties):
        keys = self.sample_keys(seed, count)
        rows = generate_embeddings(count, self.dim, seed) + shift
        rows = np.abs(rows / 8).round() if ties else rows
        self.points.add_vectors(keys, rows)
        self.model |= {key: (row, {}) for key, row in zip(keys, rows)}
        self.query = rows[0]

    @rule(seed=seeds, count=counts)
    def delete_keys(self, seed, count):
        deleted_entries = [
            self.model.pop(key) for key in self.sample_keys(seed, count) if key in self.model
        ]
        assert self.points.delete(self.sample_keys(seed, count)) == len(deleted_entries)
        self.query = deleted_entries[0][0] if deleted_entries else self.query

    @rule(seed=seeds)
    def update_metadata(self, seed):
        key = sorted(self.model)[seed % len(self.model)]
        self.points.update_metadata(key, {"seed": seed})
        self.query = self.model[key][0]
        self.model[key] = (self.query, {"seed": seed})

    @rule()
    def commit_transaction(self):
        self.connection.commit()
        self.committed = dict(self.model)

    @rule()
    def roll_back_transaction(self):
        self.connection.rollback()
        self.model = dict(self.committed)

    @rule(cache_mb=st.sampled_from([0, 0.1, 8]))
    def reopen_database(self, cache_mb):
        self.roll_back_transaction()
        self.points = eulerdb.connect(self.connection, cache_mb=cache_mb).collection(self.name)

    @invariant()
    def assert_results_match_brute_force(self):
        for points, model in ((self.points, self.model), (self.observer, self.committed)):
            distances = compute_distances([row for row, _ in model.values()], self.query)
            hits = points.search(self.query, 12, recall=1)
            assert_nearest(hits, dict(zip(model, distances)), 12)
            assert [hit.metadata for hit in hits] == [model[hit.key][1] for hit in hits]
        assert self.points.check() == len(self.model)


@pytest.mark.parametrize(
    "feature", [eulerdb.Vector("v", 3, max_size=4), eulerdb.Vector("v", 40)], ids=["kdtree", "ivf"]
)
def test_against_brute_force(engine, db, monkeypatch, feature):
    monkeypatch.setattr(KDTree, "max_rebuild_rows", 0)  # patch small trees too
    limits = settings(max_examples=12, stateful_step_count=25)
    run_state_machine_as_test(lambda: CollectionStateMachine(engine, db, feature), settings=limits)
