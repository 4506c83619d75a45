CREATE TABLE eulerdb.collections (
    id bigint PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE,
    edition bigint NOT NULL,
    created timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE eulerdb.collections IS 'Named sets of images or of vectors.';
COMMENT ON COLUMN eulerdb.collections.edition IS 'Random; changes with the list of features.';

CREATE TABLE eulerdb.features (
    id bigint PRIMARY KEY,
    collection_id bigint NOT NULL REFERENCES eulerdb.collections ON DELETE CASCADE,
    name text COLLATE "C" NOT NULL,
    position integer NOT NULL,
    spec jsonb NOT NULL,
    version bigint NOT NULL DEFAULT 0,
    facts jsonb NOT NULL DEFAULT '{}',
    UNIQUE (collection_id, name)
);
COMMENT ON TABLE eulerdb.features IS 'The kinds of vector that a collection keeps. Each has a tree.';
COMMENT ON COLUMN eulerdb.features.spec IS 'Dimension, metric, recipe version and tree settings.';
COMMENT ON COLUMN eulerdb.features.version IS 'Random; changes with the tree. 0: no tree yet.';
COMMENT ON COLUMN eulerdb.features.facts IS 'Of the tree: next node id, sums for each axis, calibration.';

CREATE SEQUENCE eulerdb.item_ids;
CREATE TABLE eulerdb.items (
    id bigint PRIMARY KEY,
    collection_id bigint NOT NULL,
    key text COLLATE "C" NOT NULL,
    long_key text COLLATE "C",
    metadata jsonb,
    digest bytea,
    path text,
    stamp bigint,
    inode bigint,
    UNIQUE (collection_id, key)
);
CREATE INDEX items_metadata ON eulerdb.items USING gin (metadata jsonb_path_ops)
    WITH (gin_pending_list_limit = 512) WHERE metadata IS NOT NULL;
CREATE INDEX items_digest ON eulerdb.items (digest) WHERE digest IS NOT NULL;
COMMENT ON TABLE eulerdb.items IS 'One row for each key. Replacing an item gives it a new id.';
COMMENT ON COLUMN eulerdb.items.key IS 'NUL, surrogates and U+FFFD are written as U+FFFD and four hex digits.';
COMMENT ON COLUMN eulerdb.items.long_key IS 'A key of over 2,000 bytes; the column key then holds its start and hash.';
COMMENT ON COLUMN eulerdb.items.digest IS 'SHA-256 of an image''s bytes; see contents.';
COMMENT ON COLUMN eulerdb.items.path IS 'The file that was read, if that is the key or no original was stored.';
COMMENT ON COLUMN eulerdb.items.stamp IS 'A hash of the file''s path, size and times, by which it is known to be unchanged.';
COMMENT ON COLUMN eulerdb.items.inode IS 'The file''s inode, by which it is known to have moved.';

CREATE TABLE eulerdb.contents (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest bytea NOT NULL,
    format text NOT NULL,
    width integer NOT NULL,
    height integer NOT NULL,
    bytes bigint NOT NULL,
    taken text,
    camera text,
    thumbnail bytea NOT NULL,
    original bytea
);
ALTER TABLE eulerdb.contents
    ALTER thumbnail SET STORAGE EXTERNAL, ALTER original SET STORAGE EXTERNAL;
CREATE INDEX contents_digest ON eulerdb.contents (digest);
COMMENT ON TABLE eulerdb.contents IS 'Facts, a JPEG thumbnail and perhaps the original bytes, once for each digest.';

CREATE TABLE eulerdb.content_checks (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest bytea NOT NULL
);
COMMENT ON TABLE eulerdb.content_checks IS
    'Contents that may have lost their last item, or that two transactions may both have stored.';

CREATE TABLE eulerdb.verdicts (
    first bytea NOT NULL,
    second bytea NOT NULL,
    key text COLLATE "C" NOT NULL,
    PRIMARY KEY (first, second, key)
);
COMMENT ON TABLE eulerdb.verdicts IS 'Pairs of digests that a user has called no duplicates, in any collection.';
COMMENT ON COLUMN eulerdb.verdicts.key IS 'Empty; or where both digests are the same, the item that stays out of groups.';

CREATE TABLE eulerdb.feature_values (
    feature_id bigint NOT NULL,
    item_id bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (item_id, feature_id)
) WITH (toast_tuple_target = 8160);
ALTER TABLE eulerdb.feature_values ALTER data SET STORAGE EXTERNAL;
COMMENT ON TABLE eulerdb.feature_values IS 'The true vectors, packed. The view vectors unpacks them.';

CREATE TABLE eulerdb.changes (
    id bigint NOT NULL,
    collection_id bigint NOT NULL,
    entries bigint NOT NULL DEFAULT 0,
    added bigint[] NOT NULL DEFAULT '{}',
    removed bigint[] NOT NULL DEFAULT '{}',
    relabelled bigint[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (collection_id, id)
);
ALTER TABLE eulerdb.changes ALTER added SET STORAGE EXTERNAL,
    ALTER removed SET STORAGE EXTERNAL, ALTER relabelled SET STORAGE EXTERNAL;
COMMENT ON TABLE eulerdb.changes IS
    'Item ids of writes that the trees have not merged yet. Every search takes them into account.';

CREATE TABLE eulerdb.nodes (
    feature_id bigint NOT NULL,
    id integer NOT NULL,
    section integer NOT NULL,
    parent integer NOT NULL,
    depth integer NOT NULL,
    children integer NOT NULL,
    axis integer NOT NULL,
    split double precision NOT NULL,
    radius double precision NOT NULL,
    size bigint NOT NULL,
    built bigint NOT NULL,
    churn bigint NOT NULL,
    block bigint NOT NULL,
    blocks integer NOT NULL,
    span integer NOT NULL,
    stamp bigint NOT NULL,
    shape bytea NOT NULL,
    PRIMARY KEY (feature_id, section, id)
) WITH (toast_tuple_target = 8160);
ALTER TABLE eulerdb.nodes ALTER shape SET STORAGE EXTERNAL;
COMMENT ON TABLE eulerdb.nodes IS 'The nodes of each feature''s tree. The view tree is easier to read.';
COMMENT ON COLUMN eulerdb.nodes.section IS 'Nodes are read by section: -1 is the trunk, any other is named after its head.';
COMMENT ON COLUMN eulerdb.nodes.size IS 'Rows below this node.';
COMMENT ON COLUMN eulerdb.nodes.built IS 'Rows below this node when it was built.';
COMMENT ON COLUMN eulerdb.nodes.churn IS 'Rows added or removed below this node since it was built.';
COMMENT ON COLUMN eulerdb.nodes.block IS 'A leaf''s first block; its other blocks have the next ids.';
COMMENT ON COLUMN eulerdb.nodes.span IS 'How many nodes are in the section that this node heads.';
COMMENT ON COLUMN eulerdb.nodes.stamp IS 'Random; changes with the section that this node heads.';
COMMENT ON COLUMN eulerdb.nodes.shape IS 'float32: the low and high corners of a box, or the centre of a ball; for sift, a code.';

CREATE TABLE eulerdb.blocks (
    feature_id bigint NOT NULL,
    id bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (feature_id, id)
);
ALTER TABLE eulerdb.blocks ALTER data SET STORAGE PLAIN;
COMMENT ON TABLE eulerdb.blocks IS 'The rows of leaves, packed to fit a page. Never updated.';

CREATE FUNCTION eulerdb.number_at(data bytea, place integer, width integer) RETURNS bigint
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN (SELECT bit_or(get_byte(data, place + i)::bigint << 8 * i) FROM generate_series(0, width - 1) i);
COMMENT ON FUNCTION eulerdb.number_at IS 'A little-endian integer.';

CREATE FUNCTION eulerdb.floats(data bytea) RETURNS real[]
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN ARRAY(
    SELECT ((1 - 2 * (bits >> 31)) * CASE exponent
        WHEN 255 THEN 'Infinity'
        WHEN 0 THEN (bits & 8388607) * 2::float8 ^ -149
        ELSE ((bits & 8388607) + 8388608) * 2::float8 ^ (exponent - 150) END)::real
    FROM generate_series(0, length(data) - 4, 4) place,
        eulerdb.number_at(data, place, 4) bits,
        LATERAL (SELECT (bits >> 23) & 255 AS exponent) parts
    ORDER BY place
);
COMMENT ON FUNCTION eulerdb.floats IS 'Little-endian float32 values.';

CREATE FUNCTION eulerdb.unpack(data bytea, spec jsonb) RETURNS real[]
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN spec ->> 'name' = 'sift' AND spec ? 'version' THEN ARRAY(
        SELECT ARRAY[eulerdb.number_at(data, at + 16, 2) / 65535.0, eulerdb.number_at(data, at + 18, 2) / 65535.0,
            0.5 ^ (get_byte(data, at + 20) / 24.0), get_byte(data, at + 21) / 256.0]::real[]
        FROM generate_series(0, length(data) - 1, 22) at)
    WHEN spec ->> 'metric' = 'hamming' THEN
        ARRAY(SELECT get_bit(data, i # 7)::real FROM generate_series(0, (spec -> 'dim')::integer - 1) i)
    WHEN length(data) = (spec -> 'dim')::integer THEN
        ARRAY(SELECT get_byte(data, i)::real FROM generate_series(0, length(data) - 1) i)
    ELSE eulerdb.floats(data) END;
COMMENT ON FUNCTION eulerdb.unpack IS 'A row of feature_values as numbers; for sift, x, y, scale and direction of each keypoint.';

CREATE VIEW eulerdb.images AS
SELECT c.name AS collection, coalesce(i.long_key, i.key) AS key, t.format, t.width, t.height,
    t.bytes, encode(i.digest, 'hex') AS sha256, i.path, coalesce(i.metadata, '{}') AS metadata
FROM eulerdb.items i
JOIN eulerdb.collections c ON c.id = i.collection_id
CROSS JOIN LATERAL (
    SELECT format, width, height, bytes
    FROM eulerdb.contents WHERE digest = i.digest LIMIT 1
) t;
COMMENT ON VIEW eulerdb.images IS 'Each stored image.';

CREATE VIEW eulerdb.vectors AS
SELECT c.name AS collection, f.name AS feature, coalesce(i.long_key, i.key) AS key,
    eulerdb.unpack(v.data, f.spec) AS vector
FROM eulerdb.feature_values v
JOIN eulerdb.items i ON i.id = v.item_id
JOIN eulerdb.features f ON f.id = v.feature_id
JOIN eulerdb.collections c ON c.id = f.collection_id;
COMMENT ON VIEW eulerdb.vectors IS 'Each item''s vector for each feature.';

CREATE VIEW eulerdb.tree AS
SELECT c.name AS collection, f.name AS feature, n.id AS node, nullif(n.parent, -1) AS parent,
    n.depth, n.children, n.size, nullif(n.axis, -1) AS axis,
    CASE WHEN n.axis >= 0 THEN n.split END AS split,
    CASE WHEN s.boxed THEN eulerdb.floats(substr(n.shape, 1, s.width)) END AS low,
    CASE WHEN s.boxed THEN eulerdb.floats(substr(n.shape, 1 + s.width)) END AS high,
    CASE WHEN length(n.shape) = s.width THEN eulerdb.floats(n.shape) END AS centre,
    CASE WHEN NOT s.boxed THEN n.radius END AS radius,
    n.blocks
FROM eulerdb.nodes n
JOIN eulerdb.features f ON f.id = n.feature_id
JOIN eulerdb.collections c ON c.id = f.collection_id
CROSS JOIN LATERAL (
    SELECT 4 * (f.spec -> 'dim')::integer AS width, (f.spec -> 'dim')::integer <= 12 AS boxed
) s;
COMMENT ON VIEW eulerdb.tree IS 'Each node, with its split (axes count from 0) and its box or ball.';

CREATE VIEW eulerdb.clusters AS
SELECT collection, feature, node AS cluster, depth, size, blocks, low, high, radius
FROM eulerdb.tree WHERE children = 0 AND size > 0;
COMMENT ON VIEW eulerdb.clusters IS 'The leaves of each tree.';

CREATE VIEW eulerdb.cluster_members AS
SELECT c.name AS collection, f.name AS feature, n.id AS cluster, coalesce(i.long_key, i.key) AS key
FROM eulerdb.nodes n
JOIN eulerdb.features f ON f.id = n.feature_id
JOIN eulerdb.collections c ON c.id = f.collection_id
CROSS JOIN generate_series(n.block, n.block + n.blocks - 1) block_id
JOIN eulerdb.blocks b ON b.feature_id = n.feature_id AND b.id = block_id
CROSS JOIN generate_series(0, eulerdb.number_at(b.data, 12, 4)::integer - 1) member
CROSS JOIN eulerdb.number_at(b.data, 24 + 8 * member, 8) item_id
JOIN eulerdb.items i ON i.id = item_id
UNION ALL
SELECT c.name, f.name, NULL, coalesce(i.long_key, i.key)
FROM eulerdb.changes p
JOIN eulerdb.collections c ON c.id = p.collection_id
JOIN eulerdb.features f ON f.collection_id = c.id
CROSS JOIN unnest(p.added) item_id
JOIN eulerdb.items i ON i.id = item_id;
COMMENT ON VIEW eulerdb.cluster_members IS
    'The keys in each cluster, read from its blocks. Items that await a merge have no cluster.';
