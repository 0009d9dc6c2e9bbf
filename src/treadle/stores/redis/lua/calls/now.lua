#!lua flags=no-writes
-- include: base

return now
