ALTER TABLE eulerdb.verdicts
    ADD mark_id bytea NOT NULL DEFAULT '',
    ADD position integer NOT NULL DEFAULT 0,
    ADD marked_digest bytea,
    ADD marked_collection text COLLATE "C",
    ADD marked_key text COLLATE "C",
    ADD other_collection text COLLATE "C",
    ADD other_key text COLLATE "C",
    ADD created timestamptz,
    DROP CONSTRAINT verdicts_pkey,
    ADD PRIMARY KEY (mark_id, position, first, second, key);
COMMENT ON COLUMN eulerdb.verdicts.mark_id IS
    'SHA-256 of the collections, keys and digests of one call of not_duplicate. Empty for a verdict of release 0.1.0.';
COMMENT ON COLUMN eulerdb.verdicts.position IS 'The row''s index in its mark, which has a row for each other image.';
COMMENT ON COLUMN eulerdb.verdicts.marked_digest IS 'The digest of the marked image: first or second.';
COMMENT ON COLUMN eulerdb.verdicts.marked_key IS 'The key that was marked, as it was at that time.';
COMMENT ON COLUMN eulerdb.verdicts.other_key IS 'A key that it was marked against, as it was at that time.';
