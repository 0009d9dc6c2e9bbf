#!lua flags=no-writes
-- include: base record keys lanes jobs rows

return rows(request.ids, request.payloads)
