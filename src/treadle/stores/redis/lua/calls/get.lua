#!lua flags=no-writes
-- include: base record jobs rows

return rows(request.ids, request.payloads)
