ALTER TABLE eulerdb.items
    ADD COLUMN device bigint, ADD COLUMN stat_time_ns bigint, ADD COLUMN decoder_version smallint;
COMMENT ON COLUMN eulerdb.items.device IS 'The device number of the file''s directory at stat_time_ns.';
COMMENT ON COLUMN eulerdb.items.stat_time_ns IS 'When stamp, inode and device were read, in nanoseconds since 1970.';
COMMENT ON COLUMN eulerdb.items.decoder_version IS 'The newest decoder for which an image''s features are known to be valid. NULL means 1.';

ALTER TABLE eulerdb.contents ADD COLUMN decoder_version smallint NOT NULL DEFAULT 1;
COMMENT ON COLUMN eulerdb.contents.decoder_version IS 'The decoder that produced the facts and the thumbnail.';
